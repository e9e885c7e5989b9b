"""Types of command-line arguments."""

import argparse
import re


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def byte_count(text: str) -> int:
    found = re.fullmatch(r"0*([1-9]\d*) ?(?:([kmg])i?)?b?", text.lower())
    if found is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 512, 64K or 16MiB, not {text!r}")
    return int(found[1]) << 10 * " kmg".index(found[2] or " ")
