"""Decides which names a save takes, by its `include` and `exclude`."""

import bisect
import hashlib
import json
import re
from collections.abc import Iterable

from shardkeep import _core
from shardkeep._base import _arguments
from shardkeep._base._arguments import Patterns
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._ranks._session import Session

_SPECIAL = re.compile(r"[*?[\\]")
# No stored name can equal these keys of the lists that the ranks merge.
_UNUSED_INCLUDES, _UNUSED_EXCLUDES, _SAVES_ANY = "\1include", "\1exclude", "\1saves any"
_PART = "\1part"


def exactly(name: str) -> str:
    """Returns the pattern that matches `name` alone."""
    return _SPECIAL.sub(r"\\\g<0>", name)


def _literal_start(pattern: str) -> str:
    """Returns the part of `pattern` before its first wildcard or escape."""
    special = _SPECIAL.search(pattern)
    return pattern[: special.start()] if special else pattern


class PatternSet:
    """A set of fnmatch patterns, in which any number of exact names cost one look-up."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(patterns)
        if wrong := [each for each in self.patterns if not isinstance(each, str)]:
            raise InvalidArgumentError(f"a pattern must be a string, and {wrong[0]!r} is not.")
        self._globs = [each for each in self.patterns if _SPECIAL.search(each)]
        self._exact = set(self.patterns).difference(self._globs)
        self._starts = tuple(map(_literal_start, self._globs))
        self._sorted = sorted(self.patterns)
        pairs = zip(self._globs, self._starts, strict=True)
        self._subtrees = tuple(start for glob, start in pairs if glob == f"{start}*")

    def matches(self, name: str) -> bool:
        return name in self._exact or (
            name.startswith(self._starts) and _core.matches_any(self._globs, name)
        )

    def matches_all_below(self, name: str) -> bool:
        """Returns whether a pattern such as "a.*" is sure to match every name below `name`."""
        return f"{name}.".startswith(self._subtrees)

    def may_match_at_or_below(self, name: str) -> bool:
        """Returns False only if no pattern can match `name` or a name below it."""
        prefix = f"{name}."
        return name in self._exact or prefix.startswith(self._starts) or self._has_start(prefix)

    def _has_start(self, prefix: str) -> bool:
        at = bisect.bisect_left(self._sorted, prefix)
        return at < len(self._sorted) and self._sorted[at].startswith(prefix)


class Selection:
    """One rank's patterns, and the names to which it has applied them."""

    def __init__(self, include: Patterns | None = None, exclude: Patterns = ()) -> None:
        """Checks the patterns. An `include` of None takes all names.

        An empty one takes nothing, as a pipeline stage without trained weights needs.
        """
        self._includes_all = include is None
        self._include = PatternSet(() if include is None else _arguments.patterns(include))
        self._exclude = PatternSet(_arguments.patterns(exclude))
        self.is_all = self._includes_all and not self._exclude.patterns
        self.taken: list[str] = []
        self.left_out: list[str] = []
        self._skipped: list[str] = []  # Nothing has been looked at below these.

    def takes(self, name: str, whole: str | None = None) -> bool:
        """Returns whether `name` is saved, and notes it.

        If `name` is a part of a tensor, `whole` names that tensor, which `include` may match
        instead.
        """
        if self.is_all:
            return True
        names = [name] if whole is None else [name, whole]
        is_included = self._includes_all or any(map(self._include.matches, names))
        is_taken = is_included and not self._exclude.matches(name)
        (self.taken if is_taken else self.left_out).extend(names)
        return is_taken

    def takes_any(self, names: list[str]) -> bool:
        """Returns whether one of `names` is taken. All of them count as seen."""
        before = len(self.taken)
        for name in names:
            self.takes(name)
        return len(self.taken) > before

    def excludes(self, name: str) -> bool:
        """Returns whether `exclude` names a tensor that is stored in parts."""
        if is_excluded := self._exclude.matches(name):
            self.left_out.append(name)
            self._skipped.append(name)
        return is_excluded

    def skips(self, name: str) -> bool:
        """Returns whether nothing in the object `name` can be taken, whatever it holds."""
        include = self._include
        is_skipped = self._exclude.matches_all_below(name) or (
            not self._includes_all and not include.may_match_at_or_below(name)
        )
        if is_skipped:
            self._skipped.append(name)
        return is_skipped

    def lists_to_merge(self) -> dict[str, list[str]]:
        """Returns the lists that the ranks have to merge before `check`."""
        if self.is_all:
            return {}
        return {
            _UNUSED_INCLUDES: _unmatched(self._include.patterns, self.taken),
            _UNUSED_EXCLUDES: self._unused_excludes(self._exclude.patterns),
            _SAVES_ANY: ["yes"] if self.taken else [],
            _PART: [self._digest()] if self.left_out or self._skipped else [],
        }

    def _digest(self) -> str:
        return _digest_of([sorted(set(each.patterns)) for each in (self._include, self._exclude)])

    def _unused_excludes(self, patterns: list[str]) -> list[str]:
        """Returns the `patterns` that match nothing here. One aimed at a skipped object is used."""
        unused = _unmatched(patterns, self.taken + self.left_out)
        insides = tuple(f"{name}." for name in self._skipped)
        unused = [each for each in unused if not each.startswith(insides)]
        return _unmatched(unused, [*self._skipped, *insides])

    def check(self, session: Session, merged: dict[str, list[str]]) -> None:
        """Raises if a pattern matches on no rank, or if nothing is left to save.

        All ranks must call this together. They talk only if a pattern is unused on some rank.
        """
        if _SAVES_ANY not in merged:
            return
        unused = {key: merged[key] for key in (_UNUSED_INCLUDES, _UNUSED_EXCLUDES)}
        if any(unused.values()):
            _, used = session.together_with_lists(lambda: self._used_here(unused), lambda own: own)
            unused = {key: sorted(set(unused[key]).difference(used[key])) for key in unused}
        for key, problem in (
            (_UNUSED_INCLUDES, "selects nothing"),
            (_UNUSED_EXCLUDES, "matches nothing"),
        ):
            if unused[key]:
                more = f", nor do {len(unused[key]) - 1} more" if len(unused[key]) > 1 else ""
                raise InvalidArgumentError(
                    f"{key[1:]}={unused[key][0]!r} {problem} in the state{more}, so nothing was "
                    "saved. Correct or remove it; the names below a key are 'key.*'."
                )
        if not merged[_SAVES_ANY]:
            raise InvalidArgumentError(
                "include and exclude leave nothing to save. Narrow exclude, and give include some "
                "patterns, or None for all names."
            )

    def _used_here(self, unused: dict[str, list[str]]) -> dict[str, list[str]]:
        """Returns those of the patterns that are `unused` on some rank which match on this one."""
        here = {
            _UNUSED_INCLUDES: _unmatched(unused[_UNUSED_INCLUDES], self.taken),
            _UNUSED_EXCLUDES: self._unused_excludes(unused[_UNUSED_EXCLUDES]),
        }
        return {key: sorted(set(unused[key]).difference(here[key])) for key in unused}


def partial_save_id(merged: dict[str, list[str]]) -> str:
    """Returns a digest of all ranks' patterns, or "" if they leave nothing out.

    A run lets a partial save take the place only of one with the same id.
    """
    digests = sorted(merged.get(_PART, []))
    return _digest_of(digests) if digests else ""


def _digest_of(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def _unmatched(patterns: list[str], names: list[str]) -> list[str]:
    """Returns the `patterns` that match none of `names`."""
    exact = set(names)

    def matches(pattern: str) -> bool:
        if not _SPECIAL.search(pattern):
            return pattern in exact
        return any(map(PatternSet([pattern]).matches, names))

    return [each for each in patterns if not matches(each)]
