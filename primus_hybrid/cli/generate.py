"""Continue a prompt with a run's model, or answer it through the chat template.

primus-cli generate runs/quickstart --prompt "The class"
primus-cli generate runs/chat --prompts questions.jsonl --chat --tools tools.json --json
"""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="RUN, RUN@STEP, a transformers folder or a Hub name")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--prompt", metavar="TEXT")
    given.add_argument("--prompts", metavar="FILE", help="JSON Lines, each with a `prompt` or with `messages`")
    parser.add_argument("--chat", action="store_true", help="take the prompt as a user's message, and give the reply")
    parser.add_argument("--system", metavar="TEXT", help="a system message for --chat")
    parser.add_argument("--tools", metavar="FILE", help="JSON schemas of tools, for the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top-p", type=float, default=0.95, help="sample from this much of the mass (default: 0.95)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument(
        "--json", action="store_true", help="print `prompt`, and the new `text` and `token_ids`; a list for --prompts"
    )


def run(args: argparse.Namespace) -> None:
    from primus_hybrid.api import generate

    result = generate(
        args.source,
        args.prompt,
        prompts=args.prompts,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        seed=args.seed,
        stream=not args.json,
        chat=args.chat,
        system=args.system,
        tools=args.tools,
    )
    if args.json:
        print(json.dumps(result))
