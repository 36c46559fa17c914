"""Conversations with tools, reasoning and weights, in swift's form and in OpenAI's."""

import json

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "시계"}}]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(city):
    return {"name": "weather", "arguments": {"city": city}}


def openai_call(city):
    return {"id": city, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


ASK = say("user", "Rain in 서울 or Oslo?")
SWIFT_FORM = {
    "tools": json.dumps([WEATHER, TOOLS[1]]),
    "messages": [
        *(say("system", "Be brief."), ASK, say("assistant", "I will look.")),
        *(say("tool_call", json.dumps(call("서울"))), say("tool_call", json.dumps(call("Oslo")))),
        *(say("tool_response", "dry"), say("tool_response", '{"rain": true}'), say("assistant", "In Oslo.")),
        *(say("user", "Thanks."), say("assistant", "Welcome.")),
    ],
}
OPENAI_FORM = {
    "tools": TOOLS,
    "messages": [
        *(say("system", "Be brief."), ASK),
        say("assistant", "I will look.", tool_calls=[openai_call("서울"), openai_call("Oslo")]),
        *(say("tool", '{"rain": true}', tool_call_id="Oslo"), say("tool", "dry", tool_call_id="서울")),
        *(say("assistant", "In Oslo."), say("user", "Thanks."), say("assistant", "Welcome.")),
    ],
}
ROWS = {
    "swift's form": SWIFT_FORM,
    "OpenAI's form": OPENAI_FORM,
    "no system text": {
        "tools": TOOLS,
        "messages": [
            *(ASK, say("assistant", None, tool_calls=[openai_call("Oslo")])),
            *(say("tool", "wet", tool_call_id="Oslo"), say("assistant", "<think>\nWet.\n</think>\n\nYes.")),
        ],
    },
    "ends in a call": {"tools": TOOLS, "messages": [ASK, say("tool_call", json.dumps(call("Oslo")))]},
    "a result after the user": {"tools": TOOLS, "messages": [ASK, say("tool", "wet"), say("assistant", "Yes.")]},
    "thoughts": {
        "messages": [
            *(ASK, say("assistant", "<think>\nHm.\n</think>\n\nNo.")),
            *(say("user", "Sure?"), say("assistant", "<think>\nWell.\n</think>\n\nYes.")),
        ]
    },
    "weights": {
        "messages": [
            *(ASK, say("assistant", "No.", loss_scale=0.5), ASK, say("assistant", "Hm.", loss_scale=0.0)),
            *(ASK, say("assistant", "Yes.", loss_scale=2.0)),
        ]
    },
}
# Each template with a loss scale.
SETTINGS = [
    *(("qwen3", "default"), ("qwen3", "last_round+ignore_empty_think"), ("qwen3", "hermes")),
    *(("qwen2_5", "default"), ("qwen2_5", "all"), ("qwen3_thinking", "default"), ("qwen3_thinking", "last_round")),
]
