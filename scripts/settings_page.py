"""Prints docs/settings.md, from the declarations in htctune/settings/declarations.py."""

from htctune.settings.arguments import ALWAYS_ON, IDLE_ARGUMENTS, REFUSED_ARGUMENTS, TRAINER_DEFAULTS
from htctune.settings.flags import OWN_FIELDS, declared_in
from htctune.settings.mapping import MapSettings
from htctune.settings.prediction import FIELDS
from htctune.settings.yaml_file import MAX_BYTES, MAX_NESTING
from htctune.tasks import TASKS


def table(fields):
    return "\n".join(
        f"| `--{field.name}` | {f'`{field.default}`' if field.default else ''} | {field.metadata['help']} |"
        for field in fields
    )


rows = table(OWN_FIELDS.values())
prediction = table(field for name, field in FIELDS.items() if field is not OWN_FIELDS.get(name))
shared = ", ".join(f"`--{name}`" for name, field in FIELDS.items() if field is OWN_FIELDS.get(name))
mapping = table(field for name, field in declared_in(MapSettings).items() if name not in OWN_FIELDS)
tasks = "\n".join(
    f"| `{name}` | {task.summary()} | `{task.default_model}` | {', '.join(task.directions())} |"
    for name, task in TASKS.items()
)
defaults = TRAINER_DEFAULTS
idle = "\n".join(
    f"| {', '.join(f'`{name}`' for name in names)} | {reason} | {', '.join(f'`{hook}`' for hook in hooks)} |"
    for reason, hooks, names in IDLE_ARGUMENTS
)
refused = "\n".join(
    f"| {', '.join(f'`{name}`' for name in names)} | {reason} |" for reason, names in REFUSED_ARGUMENTS.items()
)
print(f"""\
<!-- Written by `make docs`. Edit htctune/settings/declarations.py instead. -->
# Settings

Give a setting as a flag, or as a line of a YAML recipe that `--config FILE` names. A flag beats the recipe, and no
recipe is read unless it is named. Paths start from the folder that you submit from. A recipe may have {MAX_BYTES:,}
bytes and {MAX_NESTING} levels of nesting, and no aliases.

| Flag | Default | Meaning |
|---|---|---|
{rows}

## Tasks

| `--task` | What the model learns | Default model | Metrics |
|---|---|---|---|
{tasks}

## Prediction

[`predict.py` and `htctune predict`](predicting.md) take these:

| Flag | Default | Meaning |
|---|---|---|
{prediction}

They also take, as above: {shared}.

## Your own function

[`job.map` and `htctune map`](own-function.md) take these, and leave all other flags to your script:

| Flag | Default | Meaning |
|---|---|---|
{mapping}

They also take, as above: `--encoding`, `--columns`, `--separator`, `--quote`, `--checkpoint_minutes`, `--pause_at_step`
and `--start_over`.

## TrainingArguments

Any other name of `transformers.TrainingArguments` is passed on, such as `--num_train_epochs`, `--max_steps`,
`--warmup_steps` or `--seed`. The kit logs every {defaults["logging_steps"]} steps, and evaluates after each
{defaults["eval_strategy"]}. The epochs, the learning rate and the warm-up have [rules of their own](defaults.md).

- `--seed` decides the new layers' first weights and dropout. `--data_seed` decides which rows are held out for
  validation, and the order of the rows. Without it, the order follows `--seed`, and the held-out rows stay the same.
- `--save_steps` adds checkpoints to those of the clock.
- `--report_to tensorboard` writes to `results/RUN/tensorboard`.
- `--metric_for_best_model` chooses what early stopping watches. The default is the task's [main metric](tasks.md), and
  for classification the loss. For a metric of your own, the highest value is the best, unless you add
  `--greater_is_better false`.
- Precision follows the device: bf16 where it is native, fp16 on older GPUs, and fp32 on other CPUs. With several GPUs,
  bf16 needs all of them to have it. `--bf16 false
  --fp16 false` asks for fp32 everywhere.

These are refused:

| Names | Why |
|---|---|
{refused}

These flags would have no effect, so a new run refuses them. Only {", ".join(f"`{name}`" for name in ALWAYS_ON)}
can be turned on, and the others off. They are accepted if your trainer has one of the
[hooks](changing.md) in the last column, or if you [declare the flag](changing.md#add-a-flag) yourself.

| Names | Why | Hooks |
|---|---|---|
{idle}""")
