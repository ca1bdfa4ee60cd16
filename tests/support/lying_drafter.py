"""A process that accepts any target, and answers each draft request with nonsense: `python -m ... HOST:PORT`."""

import concurrent.futures
import random
import sys

import grpc

from spectre_jax.transport import drafter_pb2 as pb


def lie(order):
    trees = [
        ([2**32 - 1, 264, 5], [-1, -1, 1]),  # ids out of range
        ([1, 2], [1, 0]),  # a cycle
        ([1, 2, 3], [-1]),
        ([7, 7], [-1, -1]),
        ([9] * 5000, range(-1, 4999)),
        (random.sample(range(264), 40), [-1] * 40),
    ]
    drafts = [
        pb.Tree(request_id=job.request_id + (random.random() < 0.1), tokens=tokens, parents=parents)
        for job in order.jobs
        for tokens, parents in [random.choice(trees)]
    ]
    seconds = random.choice([float("nan"), float("inf"), -1.0, 0.0])
    return pb.Reply(round_id=order.round_id, drafts=drafts, steps=2**32 - 1, drafting_seconds=seconds, lost=[2**63])


def draft(messages, _):
    for message in messages:
        if message.HasField("hello"):
            yield pb.DrafterMessage(welcome=pb.Welcome(context_length=256)).SerializeToString()
        elif random.random() < 0.02:
            yield b"\xff is not a message"
        else:
            yield pb.DrafterMessage(reply=lie(message.order)).SerializeToString()


def serve(answer, address):
    """Returns a started server and its port. `answer` yields raw bytes, which the generated servicer could not send."""
    method = grpc.stream_stream_rpc_method_handler(answer, pb.TargetMessage.FromString)
    handler = grpc.method_handlers_generic_handler("spectre.v1.Drafter", {"Draft": method})
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4), handlers=[handler])
    port = server.add_insecure_port(address)
    server.start()
    return server, port


if __name__ == "__main__":
    server, _ = serve(draft, sys.argv[1])
    server.wait_for_termination()
