"""Generates an answer to each row's prompt with vLLM, in vLLM's own image.

htctune map examples/vllm_generate.py prompts.jsonl --jobs 4 image=docker://vllm/vllm-openai:v0.36.0 gpu_memory=24GB

This script has NOT BEEN RUN. Its calls were checked against the source of vLLM 0.36.0.
vLLM's answers depend on which rows share a batch. So another number of jobs, or an eviction, may change some of them.
"""

import argparse

from vllm import LLM, SamplingParams

import htctune


def main() -> None:
    job = htctune.start(htctune.MapSettings)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_column", default="prompt")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    flags = parser.parse_args()

    model = LLM(flags.model_name_or_path)
    likeliest = SamplingParams(temperature=0, max_tokens=flags.max_new_tokens)

    def answer(rows: list[dict]) -> list[dict]:
        chats = [[{"role": "user", "content": row[flags.prompt_column]}] for row in rows]
        texts = [result.outputs[0] for result in model.chat(chats, likeliest, use_tqdm=False)]
        return [{"prediction": text.text, "unfinished": text.finish_reason == "length"} for text in texts]

    # vLLM forms its own batches, and is fastest with many rows to choose from.
    job.map(answer, batch_size=1024)


if __name__ == "__main__":
    main()
