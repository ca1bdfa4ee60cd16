"""A target's drafters as one: which of them has a request, and how long a round must allow for them."""

import collections
from collections.abc import Iterable

from spectre_jax.core.draft_messages import Growth
from spectre_jax.core.request import Request
from spectre_jax.speculation.remote.compression import Compression
from spectre_jax.speculation.remote.request_state import DraftRequestState, DraftSpec
from spectre_jax.speculation.remote.session import Session


class Drafters:
    def __init__(self, sessions: list[Session], compression: Compression) -> None:
        self.sessions = sessions
        self.compression = compression

    @property
    def respond(self) -> bool:
        return any(session.responds for session in self.sessions)

    @property
    def can_order(self) -> bool:
        return any(session.can_order for session in self.sessions)

    def step_seconds(self, batch: int, width: int) -> float:
        """A round waits for the slowest drafter."""
        sessions = self._in_use()
        return max(session.step_seconds(-(-batch // len(sessions)), width) for session in sessions)

    def round_trip(self) -> float:
        return max(session.round_trips.estimate() for session in self._in_use())

    def order(self, specs: Iterable[DraftSpec], growth: Growth | None, *, probe: bool = False) -> None:
        orders = collections.defaultdict[Session | None, list[DraftSpec]](list)
        for spec in specs:
            orders[self._session(spec[0]) or self._assign(spec[0])].append(spec)
        for session, own in orders.items():
            if session and session.can_order:
                session.order(session.jobs(own, self.compression, probe=probe), growth)

    def release(self, request: Request) -> None:
        if session := self._session(request):
            session.release([request.id])

    def states_of(self, requests: Iterable[Request]) -> list[DraftRequestState]:
        """Of those that a drafter has."""
        ids = [request.id for request in requests]
        return [session.states[id_] for session in self.sessions for id_ in ids if id_ in session.states]

    def states(self) -> list[DraftRequestState]:
        return [state for session in self.sessions for state in session.states.values()]

    def _in_use(self) -> list[Session]:
        return [session for session in self.sessions if session.responds] or self.sessions

    def _assign(self, request: Request) -> Session | None:
        """A request goes to the least loaded drafter, and stays until that one's breaker opens."""
        session = min((each for each in self.sessions if each.responds), key=lambda each: each.load, default=None)
        if session:
            session.states[request.id] = DraftRequestState(request)
        return session

    def _session(self, request: Request) -> Session | None:
        for session in self.sessions:
            if request.id in session.states:
                return session
        return None
