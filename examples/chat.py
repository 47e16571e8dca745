"""Chats with a model of Hugging Face, and prints each answer as it is generated.

Each line of the standard input is a message.
"""

import argparse
import sys

import torch
import transformers

import torch_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    model = torch_kernels.optimize(model.to(device))
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    messages = []
    print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(device)
        text = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, streamer=streamer)
        answer = tokenizer.decode(text[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    print(torch_kernels.explain(model), file=sys.stderr)


if __name__ == "__main__":
    main()
