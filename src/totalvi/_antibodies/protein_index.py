"""Matching of an antigen's name, as a user types it, to the proteins of a panel."""

from collections import defaultdict
from collections.abc import Iterable

from totalvi._antibodies.antigens import look_up_target, normalize_name
from totalvi._antibodies.names import parse_panel
from totalvi._utils.names import check_choice, format_names


class ProteinIndex:
    """A lookup by a protein's exact name, or else by any spelling of its antigen."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.antibodies = parse_panel(self.names)
        self._names_by_target: dict[str, list[str]] = defaultdict(list)
        for name, antibody in zip(self.names, self.antibodies, strict=True):
            self._names_by_target[normalize_name(antibody.target)].append(name)

    def find_by_target(self, antigen: str) -> list[str]:
        """Return all proteins that bind `antigen`, such as its several clones."""
        return self._names_by_target.get(normalize_name(look_up_target(antigen) or antigen), [])

    def find_name(self, query: str) -> str | None:
        """Return the one protein that `query` names, or `None`. Raise if it names several."""
        matches = [query] if query in self.names else self.find_by_target(query)
        if len(matches) > 1:
            raise ValueError(
                f"{query!r} matches several proteins: {format_names(matches)}. Use a full name."
            )
        return matches[0] if matches else None

    def get_name(self, query: str) -> str:
        """Return the one protein that `query` names. Raise if there is none."""
        name = self.find_name(query) or query
        check_choice(name, self.names, description="protein")
        return name
