"""Finding an answer in text, and comparing it with the gold ones."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from srr1_jax.agents.words import COMMON_WORD, OPENING_WORD, UNSPACED, normalise, split_words
from srr1_jax.episode import Episode, Question

RULES = 2  # the version of the scoring rules; raise it when an episode's reward, EM or F1 changes

YES_OR_NO = {
    " ".join(split_words(word))
    for word in (
        "yes",
        "no",
        "是",
        "是的",
        "不是",
        "否",
        "はい",
        "いいえ",
        "예",
        "네",
        "아니요",
        "ใช่",
        "ไม่ใช่",
    )
}
CLOSED_ANSWERS = YES_OR_NO | {"noanswer"}  # these earn no part credit
ASKS_FOR_A_NAME = re.compile(r"\W*(which|what|who|whom|whose)\s", re.IGNORECASE)
BRACES = re.compile(r"\\([a-z]+) ?\{|[{}]")
STYLES = re.compile(
    "(text|math)(|bf|it|rm|sf|tt|sc|sl|up|normal)|emph|underline|mbox|operatorname|bm|boldsymbol"
)
SWITCHES = re.compile(r"\\(?:bf|it|rm|sf|tt|sc|em|bfseries|itshape|displaystyle)\b\s*")
SPACES = re.compile(r"\\q?quad\b|(?<=[^\W\d])(?:~|\\[,;:])|(?<=\w)(?:~|\\[,;:])(?=[^\W\d])")  # not 1\,000


def exact_match(prediction: str, answers: Sequence[str]) -> int:
    pairs = (_compared(prediction, answer) for answer in answers)
    return int(any(predicted and predicted == gold for predicted, gold in pairs))


def covers_answer(prediction: str, answers: Sequence[str]) -> int:
    """Cover-EM as papers report it: a normalised gold is a substring of the normalised prediction."""
    return int(any(gold and gold in normalise(prediction) for gold in map(normalise, answers)))


def f1_score(prediction: str, answers: Sequence[str]) -> float:
    def overlap(predicted: list[str], gold: list[str]) -> float:
        if predicted != gold and CLOSED_ANSWERS & {" ".join(predicted), " ".join(gold)}:
            return 0.0
        shared = (Counter(predicted) & Counter(gold)).total()
        return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0

    return max((overlap(*_compared(prediction, answer)) for answer in answers), default=0.0)


def _compared(prediction: str, answer: str) -> tuple[list[str], list[str]]:
    """The words of both. They are the official ones, unless those cannot express this gold answer."""
    predicted, gold = normalise(prediction).split(), normalise(answer).split()
    if not gold:  # `A` keeps its article, and `$` its punctuation
        read = split_words if split_words(answer) else str.split
        return read(prediction.lower()), read(answer.lower())
    if UNSPACED.search(answer):
        ours, theirs = split_words(" ".join(predicted)), split_words(" ".join(gold))
        # The benchmarks have golds such as `Boni 渤泥`, where a shared word earns its official credit.
        if ours == theirs or not (re.search("[A-Za-z]", answer) and set(predicted) & set(gold)):
            return ours, theirs
    return predicted, gold


def is_yes_or_no(question: Question) -> bool:
    """The first gold decides, since `NO` is an alias of Norway. `Which band…?` may be answered by `Yes`."""
    gold = " ".join(split_words("".join(question.answers[:1]).lower()))
    return gold in YES_OR_NO | {"true", "false"} and not ASKS_FOR_A_NAME.match(question.text)


def contains_answer(text: str, answers: Sequence[str]) -> bool:
    """Whole words only, with punctuation either deleted (`7,531`) or read as spaces (`Norway's`).

    A common word counts only with its capitals, so that the gold `IN` is not found in `It rains in spring`.
    """
    worded = [answer for answer in answers if split_words(answer)]
    if not worded:  # such as `!!!`
        return any(answer.strip() in text for answer in answers if answer.strip())
    common = [answer for answer in worded if COMMON_WORD.fullmatch(normalise(answer))]
    others = [answer.lower() for answer in worded if answer not in common]
    capitals = [_without_article(answer.upper() if answer.islower() else answer) for answer in common]
    return _holds(text.lower(), others, {"a", "an", "the"}) or _holds(OPENING_WORD.sub(" ", text), capitals)


def _without_article(answer: str) -> str:
    return re.sub(r"(?i)^(?:a|an|the) +", "", answer.strip())


def _holds(text: str, answers: Sequence[str], ignored: Container[str] = ()) -> bool:
    for punctuation in ("", " ") if answers else ():
        whole, *golds = (
            " ".join(word for word in split_words(each, punctuation) if word not in ignored)
            for each in (text, *answers)
        )
        if any(gold and f" {gold} " in f" {whole} " for gold in golds):
            return True
    return False


def last_box(text: str) -> str | None:
    r"""What the last balanced `\boxed{}` holds, without styles such as `\text{}` and `\textbf{}`."""
    boxes = [(opening.end(), closing) for opening, closing in _brace_pairs(text) if opening[1] == "boxed"]
    if not boxes:
        return None
    content = text[slice(*max(boxes))]
    letters = list(content)
    for opening, closing in _brace_pairs(content):
        if STYLES.fullmatch(opening[1] or ""):
            for index in (*range(*opening.span()), closing):
                letters[index] = ""
    return SPACES.sub(" ", SWITCHES.sub("", "".join(letters))).strip()


def boxed_prediction(episode: Episode) -> str:
    boxes = (last_box(text) for text in reversed(episode.policy_texts()))
    return next((box for box in boxes if box is not None), "")


def last_reply(episode: Episode) -> str:
    """The policy's last text, without a thought that opens it."""
    return re.sub("(?s)^<think>(.*?</think>)?", "", "".join(episode.policy_texts()[-1:]).strip()).strip()


def _brace_pairs(text: str) -> list[tuple[re.Match, int]]:
    pairs, opened = [], []
    for brace in BRACES.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened:
            pairs.append((opened.pop(), brace.start()))
    return pairs
