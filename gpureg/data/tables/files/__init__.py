"""CSV, Parquet and Arrow files, and folders of them, as tables."""
