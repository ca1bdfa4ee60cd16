"""Describes the public interface as JSON, using only that interface. documented.py cuts that down for the record.

In a description, a dict may gain keys and a list may gain items. Any other value must stay as it is.
"""

import argparse
import dataclasses
import inspect
import json
import runpy
import tempfile
from unittest import mock

from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import spectre_jax
from spectre_jax.transport import drafter_pb2
from tests.released.servers import eventually


def commands():
    return dict(_describe_command("spectre", _parser()))


def _parser():
    """The parser that `python -m launch` builds, whichever module builds it."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            runpy.run_module("launch", run_name="__main__")
        except SystemExit:
            return parse.call_args.args[0]


def _describe_command(name, parser):
    flags = {}
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from _describe_command(f"{name} {word}", subparser)
        elif action.option_strings:
            flags |= dict.fromkeys(action.option_strings, _describe_flag(action))
        else:
            positionals += 1
            flags[f"argument {positionals}"] = _describe_flag(action)
    yield name, flags


def _describe_flag(action):
    flag = {"required": action.required, "takes a value": action.nargs != 0}
    if action.choices:
        flag["choices"] = list(action.choices)
    if isinstance(action, argparse._AppendAction) or action.nargs in ("+", "*"):
        flag["repeats"] = True
    return flag


def python_api():
    api = {
        "spectre_jax": {name: {} for name in spectre_jax.__all__},
        "Completion": {field.name: {} for field in dataclasses.fields(spectre_jax.Completion)},
        "SamplingParams": {
            field.name: {"default": field.default} if isinstance(field.default, int | float) else {}
            for field in dataclasses.fields(spectre_jax.SamplingParams)
        },
        "LLM": _describe_signature(spectre_jax.LLM),
    }
    for method, function in inspect.getmembers(spectre_jax.LLM, inspect.isfunction):
        api[f"LLM.{method}"] = _describe_signature(function)
    return api


def _describe_signature(function):
    described = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or parameter.name == "self":
            continue
        entry = described[parameter.name] = {} if parameter.default is parameter.empty else {"optional": True}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            entry["position"] = position
    return described


def protocol():
    file = descriptor_pb2.FileDescriptorProto.FromString(drafter_pb2.DESCRIPTOR.serialized_pb)
    described = {}
    for message in file.message_type:
        described[f"{file.package}.{message.name}"] = {
            field.name: _describe_field(message, field) for field in message.field
        }
    for service in file.service:
        described[f"{file.package}.{service.name}"] = {method.name: _describe_rpc(method) for method in service.method}
    return described


def _describe_field(message, field):
    kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        kind = f"repeated {kind}"
    elif field.proto3_optional:
        kind = f"optional {kind}"
    elif field.HasField("oneof_index"):
        kind = f"{kind} in oneof {message.oneof_decl[field.oneof_index].name}"
    return {"number": field.number, "type": kind}


def _describe_rpc(method):
    return {
        "takes": "stream " * method.client_streaming + method.input_type,
        "returns": "stream " * method.server_streaming + method.output_type,
    }


MODEL_NAME = "tiny"
_NATIVE = dict(text="Once upon", sampling_params=dict(temperature=0, max_new_tokens=12, ignore_eos=True))
_SCORED = dict(return_logprob=True, top_logprobs_num=2, return_text_in_logprobs=True)
_STOPPED = dict(text="a", sampling_params=dict(temperature=0, stop_token_ids=[7], logit_bias={7: 100}))
_TEXT = dict(prompt="Once upon", temperature=0, max_tokens=6, logprobs=2)
_CHAT = dict(messages=[dict(role="user", content="Hi")], temperature=0, max_tokens=6)
_SCORED_CHAT = _CHAT | dict(logprobs=True, top_logprobs=2)
_THINKING_CHAT = _CHAT | dict(response_format=dict(type="json_object"))  # A schema opens the thinking.
_TOOL = dict(type="function", function=dict(name="f", parameters=dict(type="object", additionalProperties=False)))
_TOOL_CHAT = _CHAT | dict(tools=[_TOOL], tool_choice=_TOOL, reasoning_effort="none", max_tokens=100)
_STREAM = dict(stream=True, stream_options=dict(include_usage=True))
_TENANT = dict(rid="mine", cache_salt="salt")
_RESPONSE = dict(input="Hi", instructions="Be brief.", temperature=0, max_output_tokens=6, store=True)
_MESSAGE = _CHAT | dict(model="any", system="Be brief.", stop_sequences=["never"])
_POSTED = {
    "/generate (prompt logprobs)": _NATIVE | _SCORED | _TENANT | dict(logprob_start_len=0, token_ids_logprob=[7]),
    "/generate (regex)": dict(input_ids=[7], sampling_params=dict(regex="a|b", temperature=0)),
    "/generate (ebnf)": dict(input_ids=[7], sampling_params=dict(ebnf='root ::= "a"', temperature=0)),
    "/v1/completions (token ids)": _TEXT | _TENANT | dict(echo=True, return_token_ids=True),
    "/v1/chat/completions (token ids)": _CHAT | _TENANT | dict(return_token_ids=True),
    "/v1/responses (stream)": _RESPONSE | dict(stream=True),
    "/v1/messages": _MESSAGE,
    "/v1/messages (stream)": _MESSAGE | dict(stream=True),
    "/v1/messages/count_tokens": dict(model="any", messages=_CHAT["messages"]),
    "/tokenize": dict(prompt="Hi", add_special_tokens=False),
    "/v1/tokenize": dict(messages=_CHAT["messages"]),
    "/detokenize": dict(tokens=[7], skip_special_tokens=False),
    "/v1/detokenize": dict(tokens=[[7], [8]]),
    "/generate": _NATIVE | _SCORED,
    "/generate (stopped)": _STOPPED,
    "/generate (batch)": _NATIVE | dict(text=["a", "b"]),
    "/generate (stream)": _NATIVE | _SCORED | dict(stream=True),
    "/generate (batch stream)": _NATIVE | dict(text=["a", "b"], stream=True),
    "/generate (bad input)": {},
    "/v1/completions": _TEXT,
    "/v1/completions (stream)": _TEXT | _STREAM,
    "/v1/chat/completions": _SCORED_CHAT,
    "/v1/chat/completions (stream)": _SCORED_CHAT | _STREAM,
    "/v1/chat/completions (thinking stream)": _THINKING_CHAT | _STREAM,
    "/v1/chat/completions (tool)": _TOOL_CHAT,
    "/v1/chat/completions (tool stream)": _TOOL_CHAT | _STREAM,
}
_DESCRIBING = (
    "/health",
    "/health_generate",
    "/metrics",
    "/v1/models",
    f"/v1/models/{MODEL_NAME}",
    "/model_info",
    "/get_model_info",
    "/server_info",
    "/get_server_info",
    "/get_load",
    "/round_history?since=0",
    "/nowhere",
)


def await_drafts(target):
    """The link comes up in the background, and a first reply may be late on a busy machine."""

    def accepted():
        return target.request("POST", "/generate", _NATIVE).json()["meta_info"]["spec_accept_token_num"]

    eventually(accepted)


def routes(target):
    """`target` serves the chat model as MODEL_NAME, with drafts from a remote drafter."""
    described = {}

    def call(method, name, body=None, path=None):
        response = target.request(method, path or name.split()[0], body)
        described[f"{method} {name}"] = _describe_response(response)
        return response

    await_drafts(target)
    for name, body in _POSTED.items():
        call("POST", name, body)
    stored = call("POST", "/v1/responses", _RESPONSE).json()["id"]
    call("POST", "/v1/responses (continued)", _RESPONSE | dict(previous_response_id=stored))
    for method in ("GET", "DELETE"):
        call(method, "/v1/responses/ID", path=f"/v1/responses/{stored}")
    for name in _DESCRIBING:
        call("GET", name)
    call("POST", "/abort_request", {"rid": "absent"})
    call("POST", "/abort_request (all)", {"abort_all": True})
    eventually(lambda: call("POST", "/flush_cache").is_success)
    with tempfile.TemporaryDirectory() as folder:
        call("POST", "/start_profile", {"output_dir": folder, "with_stack": False})
        call("POST", "/stop_profile")
    same = target.request("GET", "/model_info").json()["model_path"]
    call("POST", "/update_weights_from_disk", dict(model_path=same, weight_version="2", abort_all_requests=True))
    return described


def _describe_response(response):
    kind, documents = response.headers.get("content-type", "").partition(";")[0], []
    described = {"status": response.status_code}
    if kind == "application/json":
        documents = [response.json()]
    elif kind == "text/event-stream":
        events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        documents = [json.loads(event) for event in events if event != "[DONE]"]
        described["ends with [DONE]"] = events[-1] == "[DONE]"
    return described | {"fields": sorted({path for document in documents for path in _key_paths(document)})}


def _key_paths(value, path=""):
    """Such as `choices[].message.role`."""
    if path.endswith("logprobs.top_logprobs[]"):  # Its keys are tokens.
        return
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            yield inner
            yield from _key_paths(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")


def metrics(target, drafter):
    await_drafts(target)
    target.request("GET", "/nowhere")  # The count of errors has no sample until there is one.
    return _describe_metrics(target, "spectre_") | _describe_metrics(drafter, "spectre_lending")


def _describe_metrics(server, prefix):
    described = {}
    for family in text_string_to_metric_families(server.request("GET", "/metrics").text):
        if family.name.startswith(prefix):
            labels = {pair for sample in family.samples for pair in sample.labels.items()}
            described[family.name] = {
                "type": family.type,
                "labels": sorted({f"{name}={value}" if name == "source" else name for name, value in labels}),
            }
    return described
