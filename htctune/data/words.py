"""Finds the words of a text, and makes a text of words, also in scripts that put no spaces between them."""

import regex

# Unicode's classes for Chinese, Japanese, Thai and the like, and for emoji. There, each character counts as a word.
UNSPACED = r"[\p{lb=ID}\p{lb=CJ}\p{lb=SA}]"
# \X is a character with its accents, and Cf are the invisible ones, such as a soft hyphen.
WORD = rf"(?:(?!{UNSPACED})\w\p{{Cf}}*)+|(?![\s\p{{Cf}}])\X"
CHARACTER = r"\S"
_UNSPACED_CHARACTER = regex.compile(rf"(?={UNSPACED})\X")

Offsets = list[tuple[int, int]]  # where each word starts and ends in its text


def find_words(text: str, pattern: str | None) -> Offsets:
    return [word.span() for word in regex.finditer(pattern or WORD, text) if word[0].strip()]


def joined(words: list[str]) -> tuple[str, Offsets]:
    """Puts a space between two words, unless both are of a script without spaces."""
    parts, offsets, end, is_open = [], [], 0, False
    for index, word in enumerate(words):
        is_unspaced = bool(_UNSPACED_CHARACTER.match(word))
        parts.append(" " * (index > 0 and not (is_open and is_unspaced)) + word)
        end, is_open = end + len(parts[-1]), is_unspaced
        offsets.append((end - len(word), end))
    return "".join(parts), offsets


def spaced(word: str) -> str:
    """Parts the characters of a script without spaces. A plain text shows no words there, so the model learns none."""
    parted, count = _UNSPACED_CHARACTER.subn(r" \g<0> ", word)
    return " ".join(parted.split()) if count else word
