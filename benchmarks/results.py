"""The raw measurements of a case, the statistics that are derived from them, and their JSON file."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Result:
    """The measurements of one `Case`.

    Attributes:
        group: The case's group.
        name: The case's name.
        variant_labels: The labels of this package's variants.
        peer_labels: The labels of the peers.
        samples: By label, the seconds or megabytes of each round. Failed variants are absent.
        notes: By label, text to show beside the measurement.
        errors: By label, the error message of a failed variant.
        conditions: The machine, the versions and the number of rounds.
    """

    group: str
    name: str
    variant_labels: list[str]
    peer_labels: list[str]
    samples: dict[str, list[float]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    conditions: str = ""

    @property
    def title(self) -> str:
        """The `title` of the case."""
        return f"{self.group}: {self.name}"

    @property
    def best_label(self) -> str | None:
        """The label of this package's fastest variant, or None if all failed."""
        return self.find_fastest_label(self.variant_labels)

    @property
    def best_peer_label(self) -> str | None:
        """The label of the fastest peer, or None if all failed."""
        return self.find_fastest_label(self.peer_labels)

    @property
    def round_ratios(self) -> list[float]:
        """The fastest peer's sample divided by this package's, per round, sorted. Empty if a side failed."""
        if self.best_label is None or self.best_peer_label is None:
            return []
        sample_pairs = zip(self.samples[self.best_peer_label], self.samples[self.best_label], strict=False)
        return sorted(peer_sample / sample for peer_sample, sample in sample_pairs)

    @property
    def ratio(self) -> float | None:
        """The median of `round_ratios`, or None if a side failed."""
        return statistics.median(self.round_ratios) if self.round_ratios else None

    def get_median(self, label: str) -> float:
        """Return the median sample of the variant `label`."""
        return statistics.median(self.samples[label])

    def find_fastest_label(self, labels: Iterable[str]) -> str | None:
        """Return the one of `labels` with the lowest median, or None if none has samples."""
        return min((label for label in labels if label in self.samples), key=self.get_median, default=None)


def load_results(path: Path) -> dict[str, Result]:
    """Return the results in the JSON file `path` by title, or none if it does not exist."""
    results = [Result(**fields) for fields in json.loads(path.read_text())] if path.exists() else []
    return {result.title: result for result in results}


def save_results(results: Iterable[Result], path: Path) -> None:
    """Write `results` to the JSON file `path` atomically, so that an interruption loses no earlier result."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps([asdict(result) for result in results], indent=1))
    temporary_path.replace(path)
