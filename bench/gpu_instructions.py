"""Counts the instructions in the kernels' tensor-core loops, from their disassembly. Needs no GPU.

    python bench/gpu_instructions.py build/release/src/kernels/*.fatbin --kernel MultiplyFew

`cuobjdump` and `nvdisasm` must be on the PATH. The counts are for one warp and one pass through a loop's
code: both sides of a branch count, and a loop within it counts once. Bytes come from global memory, and are
loaded into registers or copied to shared memory, as if all 32 lanes took part.
"""

import argparse
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LANES = 32
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?\w+)\s+)?([\w.]+)([^;]*);")
COLUMNS = ("address", "depth", "instructions", "MMA", "loaded", "copied", "per byte", "commonest")
LINE = "{:>8}{:>6}{:>13}{:>5}{:>8}{:>8}{:>10}  {}"
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Instruction(NamedTuple):
    address: int
    name: str
    modifiers: list[str]
    operands: str

    @property
    def warp_bytes(self) -> int:
        return LANES * next((WIDTHS[each] for each in self.modifiers if each in WIDTHS), 4)


def kernels(fatbin: Path, target: str) -> Iterator[tuple[str, list[Instruction]]]:
    command = ["cuobjdump", "--dump-sass", "--gpu-architecture", target, str(fatbin)]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for function in listing.split("Function : ")[1:]:
        code = []
        for address, _, opcode, operands in INSTRUCTION.findall(function):
            name, *modifiers = opcode.split(".")
            code.append(Instruction(int(address, 16), name, modifiers, operands))
        yield function.split()[0], code


def loops(code: list[Instruction]) -> list[range]:
    """Returns the addresses from each target of a backward branch to the last such branch."""
    # The compiler puts rare paths after the kernel's end. Their branches back are not loops.
    end = max(each.address for each in code if each.name == "EXIT")
    lasts = {}
    for each in code:
        if each.name == "BRA" and (target := int(each.operands.split()[-1], 16)) < each.address < end:
            lasts[target] = each.address
    return [range(first, lasts[first] + 1) for first in sorted(lasts)]


def describe_loops(code: list[Instruction]) -> Iterator[str]:
    """Yields a line for each loop with tensor-core instructions. Its depth is 0 if no loop is around it."""
    spans = loops(code)
    for span in spans:
        body = [each for each in code if each.address in span]
        counts = Counter(each.name for each in body)
        if not (products := sum(count for name, count in counts.items() if name.endswith("MMA"))):
            continue
        depth = sum(other.start < span.start and span.stop <= other.stop for other in spans)
        loaded = sum(each.warp_bytes for each in body if each.name in ("LDG", "LD"))
        copied = sum(each.warp_bytes for each in body if each.name == "LDGSTS")
        ratio = f"{len(body) / (loaded + copied):.3f}" if loaded + copied else "-"
        commonest = ", ".join(f"{count} {name}" for name, count in counts.most_common(5))
        yield LINE.format(f"{span.start:x}", depth, len(body), products, loaded, copied, ratio, commonest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fatbins", nargs="+", type=Path)
    parser.add_argument("--kernel", action="append", help="a kernel's name; may be repeated (default: all)")
    parser.add_argument("--target", default="sm_90")
    args = parser.parse_args()
    for fatbin in args.fatbins:
        for name, code in kernels(fatbin, args.target):
            if (args.kernel is None or name in args.kernel) and (lines := list(describe_loops(code))):
                print(f"{name}, {args.target}", LINE.format(*COLUMNS), *lines, sep="\n")


if __name__ == "__main__":
    main()
