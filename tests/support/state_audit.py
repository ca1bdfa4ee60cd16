"""Keeps tokens where recurrent states would be, and holds every pass to the contract of the gated delta op."""

from kernels_pallas.gated_delta.batch import MAX_SAVES


class StateAudit:
    def __init__(self, config):
        self.config = config
        self.states = {}  # by slot or snapshot: the tokens that it has folded in
        self.log = {}  # by cell
        self.restored = self.saved = 0

    def run(self, passes):
        """Takes each sequence's run, its tokens up to the end of its nodes, and its first node's position."""
        read = [run.source for run, _, _ in passes if run.source != run.slot]
        written = [slot for run, _, _ in passes for slot in (run.slot, *dict(run.saves).values())]
        assert len(set(written)) == len(written)
        assert not set(read) & set(written)
        self.restored += len(read)
        for (slot, source, folded, settled, saves), tokens, start in passes:
            assert 0 <= slot < self.config.max_running
            assert folded <= min(start, settled) <= settled <= len(tokens)
            assert max(start - folded, len(tokens) - settled) <= self.config.log_size
            assert len(saves) <= MAX_SAVES
            assert (self.states[source] if folded else []) + self.logged(slot, range(folded, start)) == tokens[:start]
            self.states[slot] = tokens[:settled]
            for position in range(max(start, settled), len(tokens)):
                self.log[self.config.log_cell(slot, position)] = tokens[position]
            for point, snapshot in saves:
                assert start < point <= settled
                assert 0 <= snapshot - self.config.max_running < self.config.snapshots
                self.states[snapshot] = tokens[:point]
                self.saved += 1

    def decode(self, slot, tokens):
        """Nobody else may have written to the slot since the request's last step."""
        assert self.states[slot] == tokens[: len(self.states[slot])]
        self.states[slot] = tokens[:-1]

    def logged(self, slot, positions):
        return [self.log[self.config.log_cell(slot, position)] for position in positions]

    def move(self, moves):
        self.log.update({new: self.log[old] for _, _, old, new in moves})
