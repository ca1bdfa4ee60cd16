"""A served model whose engine is a script, so that a test of the front end compiles nothing and waits for no step."""

import dataclasses
import threading

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.request import FIRST_WEIGHT_VERSION, EngineOutput, Logprob
from spectre_jax.engine.engine import Status
from spectre_jax.engine.ipc import messages
from spectre_jax.engine.ipc.client import EngineClient, Hardware
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

NO_REPLY = object()


class ScriptedModel:
    """A `ServedModel` with a checkpoint's real tokenizer, and a real `EngineClient` whose messages it answers itself.

    Each new request goes to `respond`, which `say` sets. One that is left running is moved on by `step` and `finish`.
    """

    def __init__(self, folder):
        self.options = EngineOptions()
        self.checkpoint = open_checkpoint(folder)
        self.tokenizer = Tokenizer(self.checkpoint)
        sizes = dict(page_size=16, num_pages=64, max_running=4, prefill_chunk=16, draft_tokens=1, buckets=(16,))
        self.scheduler_config = SchedulerConfig(
            vocab_size=self.checkpoint.config.vocab_size, context_length=256, **sizes
        )
        self.hardware = Hardware("script", 1, "float32")
        self.client = EngineClient(self._handle)

        self.running = {}  # requests by id
        self.aborted = []  # requests that the front end stopped
        self.commands = []
        self.status = _idle_status()
        # By the command's type: a value, an error, or NO_REPLY. Any other command is answered with None.
        self.replies = {
            messages.GetStatus: self.status,
            messages.FlushCache: True,
            messages.StopProfile: InputError("no profile is being taken"),
        }
        self._changed = threading.Condition()
        self.say("Yes.")

    def say(self, *pieces, finish="stop"):
        """Answers each later request with these texts or lists of tokens, an output each. With `finish`, it then ends.

        Returns a list that those requests are added to.
        """
        requests = []

        def respond(request):
            requests.append(request)
            for piece in pieces:
                self.send(request, piece)
            if finish:
                self._finish(request, finish)

        self.respond = respond
        return requests

    def send(self, request, piece, **fields):
        """Sends one output, with any other `fields` of `EngineOutput`."""
        tokens = self.tokenizer.encode(piece) if isinstance(piece, str) else piece
        logprobs = [] if request.sampling.params.logprobs is None else [Logprob(-1.0)] * len(tokens)
        output = EngineOutput(request.id, tokens, logprobs=logprobs, **fields)
        if output.finish_reason or output.error:
            self.running.pop(request.id, None)
        self.client.handle([output])

    def step(self, piece):
        for request in list(self.running.values()):
            self.send(request, piece)

    def finish(self, reason="stop"):
        for request in list(self.running.values()):
            self._finish(request, reason)

    def wait_until(self, condition):
        """Waits for a message from the front end after which `condition` holds."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout=60)

    def close(self):
        self.client.handle(messages.Failure(SpectreError("the engine has shut down")))

    def _finish(self, request, reason):
        self.send(request, [*self.checkpoint.eos_ids] if reason == "stop" else [], finish_reason=reason)

    def _handle(self, message):
        with self._changed:
            match message:
                case messages.AddRequests(requests):
                    for request in requests:
                        self.running[request.id] = request
                        self.respond(request)
                case messages.Abort(request_id) if request := self.running.pop(request_id, None):
                    self.aborted.append(request)
                case messages.Query(query_id, command):
                    self.commands.append(command)
                    reply = self.replies.get(type(command))
                    if isinstance(reply, SpectreError):
                        self.client.handle(messages.Reply(query_id, error=reply))
                    elif reply is not NO_REPLY:
                        self.client.handle(messages.Reply(query_id, reply))
            self._changed.notify_all()


def _idle_status():
    counts = dict.fromkeys((field.name for field in dataclasses.fields(Status)), 0)
    return counts | dict(
        weight_version=FIRST_WEIGHT_VERSION,
        kv_tokens=1024,
        mode=Mode.PLAIN,
        rounds={},
        drafted_tokens={},
        accepted_tokens={},
        drafters=[],
        lending=dict(targets=0, requests=0, steps=0, refused=0),
    )
