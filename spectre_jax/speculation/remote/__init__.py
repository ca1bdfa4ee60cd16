"""The target's side of a remote drafter: sessions, the circuit breaker and prompt compression."""
