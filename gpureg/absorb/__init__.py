"""Effects that are absorbed: fitted without their dummies ever being written out."""
