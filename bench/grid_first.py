"""Print the seconds of a new process's first call, with its imports. The data is already at hand.

python grid_first.py FOLDER WIDTH INTERFACE FEATURE PEER
"""

import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

from grid_data import open_interface
from grid_peers import PEERS


def main(folder, width, interface, feature, name):
    warnings.simplefilter("ignore")
    given = open_interface(interface, Path(folder))
    start = time.perf_counter()
    if name == "gpureg":
        import_module("grid_tasks").tasks(interface, given, int(width), Path(folder))[feature]()
    else:
        peer = PEERS[feature][name]
        model = [peer.prepare(given.forms["arrays"]())] if peer.prepare else []
        peer.run(*model, given.forms[peer.form]())
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
