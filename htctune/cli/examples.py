"""The end of each command's --help: an example, and the macros that it is most often given."""

EXAMPLES = {
    "init": "htctune init",
    "check": "htctune check script=my_script.py --config configs/base.yaml",
    "submit": "htctune submit topics gpu_memory=24GB --train_file data/topics.csv",
    "sweep": "htctune sweep recipes/study.yaml pool=ospool",
    "predict": "htctune predict topics 'corpus/*.csv' --jobs 10 --keep_columns id",
    "map": "htctune map examples/embed.py 'corpus/*.csv' --jobs 10 --output_format parquet",
    "status": "htctune status topics --watch",
    "logs": "htctune logs topics -f",
    "stop": "htctune stop topics",
    "export": "htctune export topics --latest",
    "clean": "htctune clean --dry-run",
    "report": "htctune report topics --format latex",
    "compare": "htctune compare topics-roberta topics",
    "estimate": "htctune estimate labelled --labels_file sample.csv --id_column id --by year",
    "pack": "htctune pack recipe=recipes/yelp.yaml",
    "selftest": "htctune selftest gpus=2",
}
TAKE_MACROS = ("check", "submit", "sweep", "predict", "map", "export", "selftest")
MACROS = """\
Common macros, of which docs/pools.md lists all:
  pool=ospool         chtc, ospool, local or other
  script=FILE         a script of your own
  recipe=FILE         a file of settings
  inputs=A,B          more files or folders to send
  image=URL           a container image of your own
  gpus=2              and gpu_memory=, cpus=, memory=, disk=
  variables='A=1 B=2' environment variables
  secrets=true        send .env, with your tokens"""


def epilog_of(command: str) -> str:
    paragraphs = [f"Example:\n  {EXAMPLES[command]}", *[MACROS] * (command in TAKE_MACROS)]
    return "\n\n".join(f"\b\n{paragraph}" for paragraph in paragraphs)  # \b keeps the lines as they are
