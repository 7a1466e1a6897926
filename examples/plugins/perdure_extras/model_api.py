"""Ollama's own chat API, which unlike its OpenAI-compatible one lets a call set the context."""

import json

import perdure

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "num_predict"}


class OllamaChat(perdure.ModelApi):
    class Options(perdure.Options):
        context: int = 8192

    path = "api/chat"

    def encode(self, request: perdure.ModelRequest) -> dict:
        fields = request.fields
        options = {theirs: fields[ours] for ours, theirs in _SAMPLING.items() if ours in fields}
        system = [
            {"role": "system", "content": text} for text in [fields.get("instructions")] if text
        ]
        return {
            "model": fields.get("model"),
            "messages": [*system, *map(_message, request.items)],
            "tools": [{"type": "function", "function": tool} for tool in fields.get("tools", ())],
            "options": options | {"num_ctx": self.options.context},
            # Otherwise Ollama would drop the oldest messages of a long prompt, and say nothing.
            "truncate": False,
            "stream": False,
        }

    def decode(self, body: dict, label: str) -> perdure.Answer:
        wanted = [call["function"] for call in body["message"].get("tool_calls", ())]
        return perdure.Answer.of(
            body,
            label,
            text=body["message"]["content"],
            calls=[
                perdure.ToolCall(
                    call_id=f"call_{label}_{n}",
                    name=call["name"],
                    arguments=json.dumps(call["arguments"]),
                )
                for n, call in enumerate(wanted)
            ],
            finish_reason=body["done_reason"],
            input_tokens=body.get("prompt_eval_count"),
            output_tokens=body.get("eval_count"),
        )


def _message(item: dict) -> dict:
    match item:
        case {"type": "function_call", "name": name, "arguments": arguments}:
            function = {"name": name, "arguments": json.loads(arguments)}
            return {"role": "assistant", "tool_calls": [{"function": function}]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "content": _text(output)}
        case {"role": role, "content": content}:
            return {"role": role, "content": _text(content)}
    raise ValueError(f"Ollama's API has no form for an item of type {item['type']}")


def _text(content: str | list[dict]) -> str:
    if isinstance(content, str):
        return content
    if not all("text" in part for part in content):
        raise ValueError("this API sends text only")
    return "".join(part["text"] for part in content)
