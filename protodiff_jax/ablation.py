"""What an ablation is. A sweep file's `get_config` returns a dictionary of them, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ml_collections import ConfigDict

from protodiff_jax.errors import UserError

# The name of the one table in the sweep of a plain config.
METHODS_TABLE = "methods"


@dataclass(frozen=True)
class Row:
    """One line of an ablation's table.

    Attributes:
      label: the setting, as the table shows it.
      changes: dotted config keys and their values.
      method: the method to train and test; by default the last of `config.methods`.
      series: rows with the same series are one line of the plot, and have their own reference.
      published: a paper's 1-shot figure for this row.
    """

    label: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    method: str = ""
    series: str = ""
    published: float | None = None


@dataclass(frozen=True)
class Ablation:
    """Rows that each change one config.

    Attributes:
      title: what the rows vary.
      config: what they change.
      rows: in the table's order.
      reference: the label of the row that the others' gain is measured from; by default the first.
      shots: by default the config's own. Likewise `seeds`.
      pictures: whether `protodiff report` draws Grad-CAM under each row of the first series.
    """

    title: str
    config: ConfigDict
    rows: Sequence[Row]
    reference: str = ""
    shots: Sequence[int] = ()
    seeds: Sequence[int] = ()
    pictures: bool = False

    def reference_of(self, row: Row) -> Row:
        """The reference row in the same series."""
        for other in self.rows:
            if other.series == row.series and self.reference in ("", other.label):
                return other
        raise UserError(f"{self.title!r} has no row {self.reference!r} to be its reference.")
