"""Time latentkit and its peers in turn, on the same data and cores. Run it with nothing else running."""

import argparse
import platform
import warnings
from importlib import metadata

import calls
import chains
import classes
import clustering
import conditional
import configs
import gpu
import large
import mixtures
import plug_ins
import uncertainty
import untidy
from measure import installed

from latentkit._util.threads import N_THREADS

SECTIONS = {
    section.__name__: section
    for part in (
        mixtures,
        clustering,
        chains,
        classes,
        conditional,
        plug_ins,
        configs,
        untidy,
        large,
        gpu,
        uncertainty,
        calls,
    )
    for section in part.SECTIONS
}
PACKAGES = {
    "jax": "jax",
    "numpy": "numpy",
    "sklearn": "scikit-learn",
    "pomegranate": "pomegranate",
    "gmmx": "gmmx",
    "faiss": "faiss-cpu",
    **{name: name for name in ("hmmlearn", "dynamax", "stepmix")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the unlisted shapes")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section named {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # fits that are cut short on purpose say so
    versions = [f"{name} {metadata.version(name)}" for module, name in PACKAGES.items() if installed(module)]
    print(f"{N_THREADS} cores, Python {platform.python_version()}, {', '.join(versions)}, seed {arguments.seed}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.seed)


if __name__ == "__main__":
    main()
