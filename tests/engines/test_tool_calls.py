"""vLLM's own parser finds the calls in a reply that the shipped chat template teaches."""

import json
import os
import subprocess

from in_vllm import ENVIRONMENT, NEEDS_VLLM, PYTHON

from primus_hybrid.data.chat.shipped import with_shipped_template
from primus_hybrid.data.tokenizer import load_tokenizer

pytestmark = NEEDS_VLLM

PARSE = """
import json, sys
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager

tokenizer, messages = AutoTokenizer.from_pretrained(sys.argv[1]), json.loads(sys.argv[2])
prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
reply = tokenizer.apply_chat_template(messages, return_dict=False)[len(prompt) :]
text = tokenizer.decode(reply[: reply.index(tokenizer.convert_tokens_to_ids("<|im_end|>"))], skip_special_tokens=True)
parser = ToolParserManager.get_tool_parser("hermes")(tokenizer)
found = parser.extract_tool_calls(text, ChatCompletionRequest(messages=messages[:1]))
calls = [{"name": it.function.name, "arguments": json.loads(it.function.arguments)} for it in found.tool_calls]
print(json.dumps([found.content.strip(), calls]))
"""


def test_the_hermes_parser_reads_our_calls(tmp_path):
    with_shipped_template(load_tokenizer("bytes")).save(tmp_path)
    calls = [
        {"name": "find", "arguments": {"text": 'a "é"\n', "options": {"n": [1]}}},
        {"name": "now", "arguments": {}},
    ]
    reply = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"function": call} for call in calls]}
    command = [PYTHON, "-c", PARSE, tmp_path, json.dumps([{"role": "user", "content": "Go."}, reply])]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == ["Let me see.", calls]
