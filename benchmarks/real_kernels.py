"""Print what check_op finds in other projects: ``real_kernels.py liger|library [NAME...]``.

Each finding is to be confirmed without devtest, so this has no target.
"""

import importlib
import sys

import torch

import devtest


def main() -> None:
    collection, *names = sys.argv[1:]
    if collection == "liger" and not torch.cuda.is_available():
        devtest.enable_sim("cuda")
    torch.manual_seed(0)
    cases = importlib.import_module(f"{collection}_cases").CASES
    for name in names or cases:
        op, samples, options = cases[name]
        try:
            devtest.check_op(op, samples, **options)
        except devtest.OpCheckError as error:
            print(error, end="\n\n")
        else:
            print(f"{name}: no findings.\n")


if __name__ == "__main__":
    main()
