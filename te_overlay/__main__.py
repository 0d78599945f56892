"""python -m te_overlay doctor"""

import argparse
import sys

from te_overlay import doctor

parser = argparse.ArgumentParser(prog="python -m te_overlay")
parser.add_argument(
    "command",
    choices=["doctor"],
    help="show versions, patches and back ends; build the kernels; compare GPU with CPU bytes",
)
parser.parse_args()
sys.exit(0 if doctor.examine() else 1)
