"""Time gpureg beside the peers that are installed, and check that the answers agree."""

import argparse
import compileall
import logging
import sys

import awkward
import batches
import families
import inference
import least_squares
import likelihood
import multinomial
import panels
import penalised
import resampling
import rolling
import searches
import sparse_fits
import streams
import subsets
import tables
from harness import Bench, describe_machine, optional

import gpureg
from gpureg.backend import devices
from gpureg.backend.kernels import jit

SUITES = {
    **least_squares.SUITES,
    **awkward.SUITES,
    **tables.SUITES,
    **inference.SUITES,
    **searches.SUITES,
    **likelihood.SUITES,
    **panels.SUITES,
    **resampling.SUITES,
    **multinomial.SUITES,
    **sparse_fits.SUITES,
    **families.SUITES,
    **subsets.SUITES,
    **penalised.SUITES,
    **rolling.SUITES,
    **batches.SUITES,
    **streams.SUITES,
}
# These need Dask, polars and scikit-learn, which the others do without.
grid, scaling = optional("grid"), optional("scaling")
SUITES |= grid.SUITES | scaling.SUITES if grid else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--scale", type=float, default=1, help="multiply the row counts by this")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", nargs="+", default=(), help="features and interfaces of the grid")
    parser.add_argument(
        "--first", nargs="+", default=(), help="interfaces to time in a new process"
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the grid's ratios, as .svg or .png")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    on_gpu = options.device == "cuda" or (options.device is None and devices.has_gpu())
    bench = Bench(
        on_gpu=on_gpu,
        scale=options.scale,
        only_gpureg=options.no_peers,
        cells=options.only,
        first=options.first,
    )
    print(describe_machine(), "with a GPU" if on_gpu else "")
    # One peer turns on logging for all the others.
    logging.disable(logging.INFO)
    # As pip does at installation, so that no new process has to.
    compileall.compile_dir(gpureg.__path__[0], quiet=1)
    # The figures are for a warm process. The "cold" suite times a new one.
    jit.load()
    for name in options.suites or SUITES:
        SUITES[name](bench)
    if options.chart and bench.ratios:
        optional("chart").draw(bench.ratios, bench.first_ratios, grid.SHAPES, options.chart)
    return 0 if bench.agreed else "Some answers disagree."


if __name__ == "__main__":
    sys.exit(main())
