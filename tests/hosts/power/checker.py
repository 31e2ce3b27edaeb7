"""Judges a history. It does no I/O."""

from collections import Counter
from dataclasses import dataclass, field

from tests.hosts.power.history import MAKES, Call, Event, Leftovers, Survey

_EVENTS = {
    "create": {"sandbox.created"},
    "fork": {"sandbox.created"},
    "snapshot": {"snapshot.created"},
    "volume": {"volume.created"},
    "stop": {"sandbox.stopped"},
    "restore": {"sandbox.restored"},
}


@dataclass(frozen=True)
class _Files:
    synced: dict[str, str] = field(default_factory=dict)
    unsynced: dict[str, str] = field(default_factory=dict)
    """A cut may lose these, or tear them."""

    def differences(self, found):
        paths = (self.synced.keys() | found.keys()) - self.unsynced.keys()
        return sorted(path for path in paths if self.synced.get(path) != found.get(path))


def violations(history):
    """One sentence for each broken promise."""
    model, cuts, found = _Model(), 0, []
    for entry in history:
        match entry:
            case Call():
                model.apply(entry)
            case Event():
                model.events.add(entry)
            case Survey():
                cuts += 1
                found += [f"after cut {cuts}: {problem}" for problem in model.judge(entry)]
                model.go_on_from(entry)
            case Leftovers():
                found += [f"at the end: {thing} has leaked" for thing in entry.found]
    return found


class _Model:
    def __init__(self):
        self.events = set()
        self._outcomes = {}
        """By name, the files that it may have. None among them means that it may be absent."""
        self._forks = []
        self._owed = Counter()
        """The events that answered calls must have made, by type and subject."""
        self._journal = ()

    def apply(self, call):
        for name in call.names:
            before = [None] if call.verb in MAKES else self._outcomes[name]
            after = self._result(call, before[-1])
            self._outcomes[name] = [after] if call.answered else [*before, after]
            if call.answered:
                self._owed.update((kind, name) for kind in _EVENTS.get(call.verb, ()))
        if call.verb == "fork":
            self._forks.append(call)

    def _result(self, call, before):
        match call.verb:
            case "remove":
                return None
            case "stop":
                return before
            case "write":
                return _Files(before.synced, before.unsynced | call.files)
            case "sync":
                return _Files(before.synced | before.unsynced)
        source = self._outcomes[call.source][-1] if call.source else _Files(call.files)
        return _Files(source.synced | source.unsynced)

    def judge(self, survey):
        yield from (f"{name} cannot be used: {why}" for name, why in survey.unusable.items())
        for name in sorted((self._outcomes.keys() | survey.files.keys()) - survey.unusable.keys()):
            yield from _judge_files(name, self._outcomes.get(name, [None]), survey.files.get(name))
        listed = survey.files.keys() | survey.unusable.keys()
        for fork in self._forks:
            if not fork.answered and 0 < len(listed & set(fork.names)) < len(fork.names):
                yield f"only a part of the forks {', '.join(fork.names)} exists"
        yield from self._judge_journal(survey.journal)

    def _judge_journal(self, journal):
        for event in sorted(self.events - set(journal), key=repr):
            yield f"the event {event.type} of {event.subject} is no longer at {event.cursor}"
        if journal[: len(self._journal)] != self._journal:
            yield "the journal does not begin as it did after the cut before"
        for kind, name in self._owed - Counter((event.type, event.subject) for event in journal):
            yield f"{name} lacks the event {kind}"

    def go_on_from(self, survey):
        """What a new boot has read came from the disk, so it must last."""
        self._outcomes = {name: [_Files(files)] for name, files in survey.files.items()}
        self._forks, self._journal = [], survey.journal


def _judge_files(name, outcomes, found):
    differences = [files.differences(found or {}) for files in outcomes if files]
    if found is None:
        if None not in outcomes:
            yield f"{name} is gone"
    elif not differences:
        yield f"{name} exists, and should not"
    elif all(differences):
        yield f"{name} differs in {', '.join(min(differences, key=len))}"
