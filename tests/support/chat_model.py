"""The tiny model with Qwen3's markers, and a template in its format that is short enough for the tiny context."""

import json
import shutil

from tests.support.checkpoints import EOS, write_tokenizer

TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}{% for t in tools %}{{ t.function.name + ';' }}{% endfor %}<eos>{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content.split('</think>')[-1] }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n' }}{{ call.function | tojson }}{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<eos>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""
# It behaves as Qwen3.5's does: the prompt opens the thinking, and only that since the last user message is kept.
QWEN35_TEMPLATE = r"""
{%- set latest_roles = messages | map(attribute='role') | reverse | list %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'assistant' and loop.revindex0 < latest_roles.index('user') %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content + '<eos>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' }}
{%- if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}"""
R1_TEMPLATE = r"{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}{{ '<think>\n' }}"
SAMPLING_DEFAULTS = dict(temperature=0.6, top_k=5)
END_THINK = EOS + 2


def write_chat_model(source, folder, template=TEMPLATE):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = write_tokenizer(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, **SAMPLING_DEFAULTS}))
    return str(folder)
