"""`embscale probe`: test one statement of the paper's theory on a dataset, training the cells that it needs."""

import argparse
import importlib

from embscale.cli.arguments import add_overrides, create_parser
from embscale.runtime.terminal import out, shorten_path

PROBES = {
    "perturbation": "Theorem 1: how far noise moves BPR's optimum",
    "gradients": "Lemma 1: BPR's gradients on clean and noisy samples",
    "jacobian": "Lemma 2, Theorem 2, Corollary 1: NeuMF's Jacobian and its bounds",
    "mixup": "Equations 8 and 9: graph convolution as Mixup",
    "spectrum": "Definitions 3 and 4: graph convolution as a low-pass filter",
    "contrast": "Definition 5, Theorem 3, Corollary 2: what SGL's contrastive loss does",
}


def main(argv: list[str]) -> int:
    """Run the probe that `argv` names, print its checks, and return the exit code."""
    parser = create_parser("probe", __doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "probes:\n" + "\n".join(f"  {name:14}{summary}" for name, summary in PROBES.items())
    parser.add_argument("name", choices=PROBES, metavar="NAME", help="one of the probes below")
    args = add_overrides(parser).parse_intermixed_args(argv)

    from embscale.probes.run import run_probe

    probe = importlib.import_module(f"embscale.probes.{args.name}").PROBE
    for probed, path in run_probe(args.name, probe, args.overrides, args.config_dir):
        out.print(f"\n{probed.figure.title}", style="bold")
        for statement, measure, value, requirement, verdict in (check.format_cells() for check in probed.checks):
            out.print(f"{verdict.capitalize()}: {statement}")
            out.print(f"    {measure}: {value or 'too few cells'} (needs {requirement})", style="dim")
        out.print(f"Figure: {shorten_path(path)}, which `embscale report` includes")
    return 0
