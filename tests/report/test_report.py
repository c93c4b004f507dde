import json
import re
import shutil

import pytest
import tokenization_scorer
from helpers import (
    edit_json,
    encode,
    ids_of,
    make_documents,
    read_json,
    reference_ids,
    run_command,
    train,
    validate,
    write_jsonl,
)
from tokenizers import Tokenizer

import tokenmill
from tokenmill import TokenmillError

ATTACK = "<script>document.title='run'</script><img src=x onerror=document.title='run'>\x1b[31m"
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
HINDI, JAPANESE = "नमस्ते दुनिया, यह एक वाक्य है ", "吾輩は猫である。名前はまだ無い。"


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Every section has something to show, and whatever a user can name is markup."""
    folder = tmp_path_factory.mktemp("full")
    texts = {
        ATTACK: [f"{ATTACK} {text}" for text in make_documents(400)],
        "hindi": [f"{HINDI * 3}{i}" for i in range(60)],
        "japanese": [f"{JAPANESE * 3}{i}" for i in range(60)],
    }
    held = {name: documents[::4] for name, documents in texts.items()}
    sources = [
        {
            "name": name,
            "train_file": str(
                write_jsonl(folder / f"{i}.jsonl", [text for text in texts[name] if text not in held[name]])
            ),
            "validation_file": str(write_jsonl(folder / f"held{i}.jsonl", held[name])),
        }
        for i, name in enumerate(texts)
    ]
    out = folder / "out"
    train(out, sources=sources, vocab_size=1500, sweep_vocab_sizes=[400, 800], special_tokens=[ATTACK[:37]])
    encode(out, sources=sources, shuffle=True, output_format="megatron", shard_tokens=20_000)
    assert validate(out, sources=sources, compare_with=[GPT2, BERT]).passed
    return out, sources, held


@pytest.mark.slow
def test_compression_figures_are_the_reference_s(full):
    out, _, held = full
    report = read_json(out / "report.json")
    tokenizers = [Tokenizer.from_file(str(out / "tokenizer.json")), *map(Tokenizer.from_pretrained, (GPT2, BERT))]
    assert [(each["name"], each["lossy"]) for each in report["tokenizers"][1:]] == [(GPT2, False), (BERT, True)]
    for figures, tokenizer in zip(report["tokenizers"], tokenizers, strict=True):
        tokenizer.encode_special_tokens, lines, costs = True, [], []
        for name, texts in held.items():
            rows = [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]
            count, size, words = sum(map(len, rows)), len("".join(texts).encode()), len(" ".join(texts).split())
            assert figures["sources"][name] == {
                "tokens": count,
                "bytes_per_token": size / count,
                "tokens_per_word": count / words,
            }
            lines += [" ".join(map(str, row)) for row in rows]
            costs.append(count / size)
        size = tokenizer.get_vocab_size()
        assert figures["renyi_efficiency"] == pytest.approx(
            tokenization_scorer.score("\n".join(lines), power=2.5, vocab=size)
        )
        assert figures["vocabulary_use"] == len(set(" ".join(lines).split())) / size
        assert figures["cost_ratio"] == pytest.approx(max(costs) / min(costs))
        low, middle, high = sorted(costs)
        assert figures["cost_gini"] == pytest.approx(2 * (high - low) / (3 * (low + middle + high)))
    assert report["sources_without_words"] == ["japanese"]
    assert [row["vocab_size"] for row in report["sweep"]] == [400, 800, 1500]
    tokens = sum(map(len, reference_ids(out / "sweep/400/tokenizer.json", held["hindi"])))
    assert report["sweep"][0]["bytes_per_token"]["hindi"] == len("".join(held["hindi"]).encode()) / tokens


def test_samples_and_token_file_figures(full):
    out, _, held = full
    report, tokens = read_json(out / "report.json"), tokenmill.load_tokens(out)
    for sample in report["samples"]:
        text = "".join(piece["text"] for piece in sample["pieces"])
        assert any(document.startswith(text) for document in held[sample["source"]])
        assert [[i for piece in sample["pieces"] for i in piece["ids"]]] == reference_ids(
            out / "tokenizer.json", [text]
        )
    lengths, files = list(map(len, ids_of(tokens.train) + ids_of(tokens.val))), report["token_files"]
    bins = [sum(row["from"] <= length <= row["to"] for length in lengths) for row in files["document_lengths"]]
    assert (bins, sum(bins)) == ([row["documents"] for row in files["document_lengths"]], len(lengths))
    assert (files["longest_document"], sum(files["source_shares"].values())) == (max(lengths), pytest.approx(1))


def test_the_audit_finds_what_was_planted(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["語 12345678 " + "=" * 128] * 3)
    train(tmp_path / "a", train_file=corpus, vocab_size=70_000)
    planted = shutil.copy(tmp_path / "a/tokenizer.json", tmp_path / "planted.json")
    size = len(read_json(planted)["model"]["vocab"])
    edit_json(planted, lambda config: config["model"]["vocab"].update(qz=size))
    figures = validate(tmp_path, tokenizer_name=planted).figures
    audit = figures["audit"]
    assert audit["unreachable"] == {"count": 1, "examples": [{"id": size, "text": "qz", "bytes": 2}]}
    assert (audit["longest"][0]["bytes"], audit["most_digits"], audit["partial_characters"]["count"]) == (129, 8, 1)
    assert [piece["text"] for piece in audit["indentation"][0]] == list("x:\n  y")
    assert {advice["topic"] for advice in figures["advice"]} == {"unreachable"}  # none to train another's anew
    assert {advice["topic"] for advice in validate(tmp_path / "a", train_file=corpus).figures["advice"]} == {
        "digits",
        "length",
        "newlines",
        "size",
    }


def test_advice_on_digits_needs_a_corpus_with_long_numbers(tmp_path):
    train(tmp_path, ["12345678 and so on\n"] * 3, vocab_size=295)
    for text, expected in (("12345678 and 987654", True), ("In 1999, " + "and so on " * 50, False)):
        advice = validate(tmp_path, validation_file=write_jsonl(tmp_path / "a.jsonl", [text])).figures["advice"]
        assert ("digits" in {each["topic"] for each in advice}) == expected


@pytest.mark.parametrize(("pattern", "expected"), [("gpt2", {"marks", "cost"}), ("o200k", {"cost"})])
def test_advice_about_scripts(tmp_path, pattern, expected):
    code = write_jsonl(tmp_path / "code.jsonl", [text for text in make_documents(600) if text.isascii()])
    train(tmp_path, train_file=code, vocab_size=1500, pre_tokenizer=pattern, individual_digits=True)
    sources = [
        {"name": "code", "train_file": str(code)},
        {"name": "hindi", "train_file": str(write_jsonl(tmp_path / "a.jsonl", ["किताबें पढ़ो"]))},
    ]
    assert {advice["topic"] for advice in validate(tmp_path, sources=sources).figures["advice"]} == expected


def test_advice_leaves_out_what_was_chosen_or_cannot_help(tmp_path):
    def advice(name, **options):
        train(tmp_path / "out", train_file=tmp_path / name, vocab_size=300, overwrite_output_dir=True, **options)
        (found,) = (each for each in validate(tmp_path / "out").figures["advice"] if each["topic"] == "newlines")
        return re.findall(r"--sample_by (\w+)", found["text"])

    (tmp_path / "a.txt").write_text("one line\n\n" * 5)
    write_jsonl(tmp_path / "a.jsonl", ["one line"] * 5)
    assert advice("a.txt", sample_by="line") == ["paragraph", "document"]
    assert advice("a.txt", sample_by="paragraph") == ["document"]
    assert advice("a.jsonl") == []


def test_the_header_names_its_subject_and_owns_up_to_training_text(tmp_path, trained, corpus):
    def header(**options):
        validate(tmp_path, tokenizer_name=trained, **options)
        page = (tmp_path / "report.html").read_text()
        assert str(corpus.parent) not in page
        return page.partition("</header>")[0], page

    held_out, _ = header(train_file=corpus)
    assert f"<strong>{trained.name}</strong>, measured on corpus.jsonl<" in held_out
    assert "training text" not in held_out
    assert "comes from training text" in header(train_file=corpus, val_fraction=0)[0]
    unknown, page = header(train_file=write_jsonl(tmp_path / "one.jsonl", ["a"]), val_fraction=0)
    assert "may come from training text" in unknown
    assert "1 document, 1 byte;" in page


@pytest.mark.parametrize("name", ["report.html", "report.json"])
def test_a_report_replaces_ours_and_nobody_else_s(tmp_path, trained, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TokenmillError, match="did not write"):
        validate(tmp_path, tokenizer_name=trained)
    assert (tmp_path / name).read_text() == "{}"
    validate(tmp_path, tokenizer_name=trained, overwrite_output_dir=True)
    assert len(validate(tmp_path, tokenizer_name=trained, compare_with=trained).figures["tokenizers"]) == 2
    with pytest.raises(TokenmillError, match="pass --compare_with with"):
        validate(tmp_path, tokenizer_name=trained, compare_with=tmp_path / "nowhere")


def test_the_terminal_has_the_sweep_and_the_comparison_as_text(full, capsys):
    flags = ["--output_dir", str(full[0]), "--sources", json.dumps(full[1]), "--compare_with", GPT2, BERT]
    assert run_command("validate", flags, "test") == 0
    shown = capsys.readouterr().out
    assert ("Bytes/token by size" in shown, GPT2 in shown, "\x1b" in shown) == (True, True, False)


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_the_page_in_a_browser(full, browser, width, scheme):
    page, requests = (
        browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme, bypass_csp=True),
        [],
    )
    page.on("request", lambda request: requests.append(request.url))
    page.goto((full[0] / "report.html").as_uri())
    assert (len(requests), page.title(), page.locator("script, img").count()) == (1, "Tokenizer report: passed", 0)
    assert page.inner_text("main").startswith("✓ All 20 checks passed")
    for section in ("#compression", "#sweep", "#samples .sample", "#samples .chips", "#token-files"):
        assert ATTACK[:37] in page.locator(section).first.inner_text()
    assert page.locator("#advice code").first.inner_text().startswith("--")
    assert "means little" in page.inner_text("#compression")
    assert page.locator("#sweep circle").count() == 9
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".scroll").evaluate_all("all => all.filter(each => each.scrollWidth > each.clientWidth)") == []
    brightness = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (brightness > 128) == (scheme == "light")


def test_a_fine_tuning_report_on_a_phone(tmp_path, chat_options, browser):
    chat = [{"role": "user", "content": "A line\n" * 80}, {"role": "assistant", "content": "Hello " * 60}]
    options = chat_options | {"train_file": tmp_path / "long.jsonl", "val_fraction": 0}
    options["train_file"].write_text(json.dumps({"messages": chat}))
    evaluation = write_jsonl(tmp_path / f"{'an_evaluation_set_' * 4}.jsonl", ["one two three four five six seven"])
    encode(tmp_path / "out", pack_length=131_072, decontaminate=str(evaluation), **options)
    assert validate(tmp_path / "out", compare_with=BERT, **options).passed
    page = browser.new_page(viewport={"width": 320, "height": 700})
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert page.locator(".scroll").evaluate_all("all => all.filter(each => each.scrollWidth > each.clientWidth)") == []
    sample, learned = (page.locator(f"#loss-mask {part}").first.bounding_box() for part in (".sample", ".learned"))
    assert learned["y"] + learned["height"] < sample["y"] + sample["height"]
    assert page.locator("#compression .group").first.inner_text().startswith("long.jsonl")
    assert page.locator("#compression p", has_text="‡").inner_text().startswith("‡")
    assert (
        page.locator("h3, th, .group", has_text="default").count(),
        page.get_by_text("--pre_tokenizer").count(),
    ) == (0, 0)


@pytest.mark.parametrize("damaged", ["tokens/train.bin", "tokenizer.json"])
def test_a_failure_comes_first(tmp_path, trained, corpus, browser, damaged):
    out = shutil.copytree(trained, tmp_path / "out")
    encode(out, train_file=corpus)
    (out / damaged).write_bytes(b"damaged")
    failed = [check.name for check in validate(out).checks if not check.passed]
    page = browser.new_page()
    page.goto((out / "report.html").as_uri())
    assert page.inner_text("h1").startswith(f"✗ {len(failed)} of")
    assert all(page.locator("header .fail", has_text=name).is_visible() for name in failed)
