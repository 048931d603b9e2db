"""A run of the decoding benchmark as tables and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from glulam.bench.cases import FLOAT
from glulam.bench.decode.cases import Case
from glulam.bench.decode.contenders import PEER
from glulam.bench.decode.race import Result
from glulam.bench.report import Table, card_facts
from glulam.bench.timing import Card

SUITE = "decode"


@dataclass
class DecodeRun:
    """`ours` is the backend that the ratios are of. A CPU has no `card`."""

    versions: dict[str, str]
    card: Card | None
    ours: str
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        results = [x._asdict() | {"case": asdict(x.case)} for x in self.results]
        head = {
            "suite": SUITE,
            "versions": self.versions,
            "card": self.card and self.card._asdict(),
        }
        return head | {"ours": self.ours, "results": results}

    @staticmethod
    def from_json(data: Any) -> DecodeRun:
        results = [Result(**x | {"case": Case(**x["case"])}) for x in data["results"]]
        card = Card(**data["card"]) if data["card"] else None
        return DecodeRun(data["versions"], card, data["ours"], results)

    def facts(self) -> dict[str, str]:
        return self.versions | (card_facts(self.card) if self.card else {})

    def tables(self) -> Iterator[tuple[str, Table]]:
        """One for each model. A scheme is compared with the peer in bfloat16."""
        cases = dict.fromkeys(result.case for result in self.results)
        names = list(dict.fromkeys([self.ours, *sorted(result.name for result in self.results)]))
        header = ["scheme", "work", *names, "floor", "of floor", "peer / ours", "over greedy"]
        for model in dict.fromkeys(case.model for case in cases):
            rows = [self._row(case, names) for case in cases if case.model == model]
            yield f"{model}, in milliseconds", (header, rows)
        if failed := [[str(x.case), x.name, x.failure] for x in self.results if x.failure]:
            yield "Failures", (["case", "contender", "cause"], failed)

    def _row(self, case: Case, names: list[str]) -> list[str]:
        times = {(x.case, x.name): x.milliseconds for x in self.results}
        shown = {key: "failed" if time is None else f"{time:.3f}" for key, time in times.items()}
        ours, floor = times.get((case, self.ours)), self.card and case.floor(self.card)
        peer = times.get((replace(case, scheme=FLOAT), PEER))
        greedy = case.kind == "top-p" and times.get((replace(case, kind="step"), self.ours))
        return [
            case.scheme,
            case.work,
            *(shown.get((case, name), "") for name in names),
            f"{floor:.3f}" if floor else "",
            f"{floor / ours:.0%}" if ours and floor else "",
            f"{peer / ours:.2f}" if ours and peer else "",
            f"{ours / greedy - 1:+.1%}" if ours and greedy else "",
        ]
