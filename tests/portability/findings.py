"""What must not appear in a lowered program."""

import re

from benchmarks.tpu_compiler import in_loops


def findings(stablehlo):
    found = []
    for line in stablehlo.splitlines():
        if re.search(
            r"custom_call @\w*callback|is_host_transfer = true|stablehlo\.(in|out)feed", line
        ):
            found.append(f"host callback: {line.strip()[:200]}")
        if re.search(r"stablehlo\.(dot|convolution)", line) and line.count("HIGHEST") < 2:
            found.append(f"reduced precision: {line.strip()[:200]}")
    return found


def complex128_aborts(stablehlo):
    """The operations on which the TPU compiler of jax 0.10.2 aborts, found without compiling."""
    named = r"stablehlo\.(?:convert|abs|divide|sign) .*complex<f64>"
    scatter = r"\}\) : \(tensor<[\dx]*complex<f64>>, tensor<[\dx]*i\d\d>"
    return re.findall(f"{named}|{scatter}", stablehlo)


def collectives_in_loops(hlo):
    kinds = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[\w-]*\("
    return [
        f"collective in a loop: {line[:200]}" for line in in_loops(hlo) if re.search(kinds, line)
    ]
