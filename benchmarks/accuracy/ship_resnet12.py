"""Writes an encoder that the package ships, from the stage 1 of a `mini_1shot` workdir.

python -m benchmarks.accuracy.ship_resnet12 WORKDIR NAME
"""

import argparse
from pathlib import Path

from protodiff_jax.hub import resnet12
from protodiff_jax.workdir.folder import STAGE_ONE, Workdir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("name", choices=resnet12.SHIPPED)
    arguments = parser.parse_args()
    folder = Workdir(arguments.workdir)
    settings, (weights, _) = folder.settings(), folder.load_weights(STAGE_ONE)
    variables = {"params": weights["params"]["encoder"], "batch_stats": weights["statistics"]}
    trained = resnet12.Trained({key: settings[key] for key in resnet12.KEYS}, variables)
    resnet12.write(resnet12.SHIPPED[arguments.name], trained)


if __name__ == "__main__":
    main()
