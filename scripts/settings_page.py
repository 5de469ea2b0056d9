"""Prints docs/settings.md, from the declarations in htctune/settings.py."""

from htctune.flags import OWN_FIELDS
from htctune.settings import DEFAULT_MODELS, REFUSED_ARGUMENTS, trainer_defaults
from htctune.yaml_file import MAX_BYTES, MAX_NESTING

rows = "\n".join(
    f"| `--{name}` | {f'`{field.default}`' if field.default else ''} | {field.metadata['help']} |"
    for name, field in OWN_FIELDS.items()
)
defaults = ", ".join(f"`{name}: {value}`" for name, value in trainer_defaults(lora=False).items())
refused = "\n".join(
    f"| {', '.join(f'`{name}`' for name in names)} | {reason} |" for reason, names in REFUSED_ARGUMENTS.items()
)
print(f"""\
<!-- Written by `make docs`. Edit htctune/settings.py instead. -->
# Settings

Give a setting as a flag, or as a line of a YAML recipe that `--config FILE` names. A flag beats the recipe, and no
recipe is read unless it is named. Paths start from the folder that you submit from. A recipe may have {MAX_BYTES:,}
bytes and {MAX_NESTING} levels of nesting, and no aliases.

| Flag | Default | Meaning |
|---|---|---|
{rows}

The default models are `{DEFAULT_MODELS["classification"]}` and `{DEFAULT_MODELS["causal"]}`.

## TrainingArguments

Any other name of `transformers.TrainingArguments` is passed on, such as `--num_train_epochs`, `--max_steps`,
`--warmup_steps` or `--seed`. The kit changes these defaults: {defaults}.
With LoRA, the learning rate is {trainer_defaults(lora=True)["learning_rate"]}.

- `--save_steps` adds checkpoints to those of the clock.
- `--report_to tensorboard` writes to `results/RUN/tensorboard`.
- `--metric_for_best_model` chooses what early stopping watches. The default is the validation loss.
- Precision follows the device: bf16 where it is native, fp16 on older GPUs, and fp32 on other CPUs. `--bf16 false
  --fp16 false` asks for fp32 everywhere.

These are refused:

| Names | Why |
|---|---|
{refused}""")
