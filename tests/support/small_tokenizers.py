"""Real tokenizers of each kind, trained in a moment, and texts that are hard for them."""

import random

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from raydata_feed.stages.text.fast_bpe import PATTERNS

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SENTENCES = ["The cat isn't on the mat, it's in Oslo.", "user assistant system tool\n\n  1234 caf\u00e9 <b>|_/"]
PIECES = [
    *" \n\r\t'sStTlLdmrev aZ19./!" * 3,
    *"\x00\x0b\x0c\x1c\x1f\x7f\x85\xa0\u2028\u3000\u180e\u200b\u200d\ufeff\ufffd\U0010ffff",
    *"\u017f\u212a\u0130\xdf\u01c5\u02b0\xb2\u2167\u0663\xe9\u4e2d\ud55c\u0915\u094d\U0001f600\u2581\u0120",
    *"\u0301\u0323\u1100\u1161\u0897\U00011935\U00011930",  # which NFC reorders or joins, some only in newer Unicode
    *["  ", "'ll", "'RE", "\r\n", " the", " cat", "<think>", "<think", "[x]"],
]


def odd_texts(count, seed=0):
    rng = random.Random(seed)
    return ["", " ", *SENTENCES, *("".join(rng.choices(PIECES, k=rng.choice([2, 8, 40]))) for _ in range(count))]


def splitters():
    """Each pre-tokenizer with which fastokens is used."""
    gpt2, only_bytes = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use) for use in (True, False))
    found = {"GPT-2": gpt2, "SmolLM": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2])}
    for name, pattern in PATTERNS.items():
        found[name] = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), only_bytes])
    return found


def trained(kind="bytes"):
    """It adds <s> and </s> around each text."""
    options = {"vocab_size": 330, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = splitters()["GPT-2"]
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    tokenizer.train_from_iterator(SENTENCES, trainer)
    tokenizer.add_tokens(["<think>", "</think>", AddedToken("[x]", lstrip=True, rstrip=True)])
    ends = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer


def every_pair(letters, splitter, ignore_merges=False):
    """A BPE that can merge any two of these bytes, so that nearly any other split into words gives other ids."""
    rng = random.Random(0)
    merges = [(left, right) for left in letters for right in letters]
    merges += {(left + right, rng.choice(letters)): None for left, right in rng.choices(merges, k=len(merges) // 4)}
    rng.shuffle(merges)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = splitter
    return tokenizer
