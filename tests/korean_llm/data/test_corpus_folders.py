from korean_llm.data.sources import Corpus


def write(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_linked_folders_are_read_and_hidden_ones_are_not(tmp_path, capsys):
    write(tmp_path, {"corpus/wiki/a.txt": "wiki", "corpus/wiki/.ipynb_checkpoints/a.txt": "copy", "news/b.txt": "news"})
    (tmp_path / "corpus" / "news").symlink_to(tmp_path / "news")
    (tmp_path / "corpus" / "gone.txt").symlink_to(tmp_path / "nowhere")
    assert list(Corpus((str(tmp_path / "corpus"),)).read()) == ["news", "wiki"]
    notes = capsys.readouterr().err
    assert "1 hidden files and folders are left out, such as .ipynb_checkpoints" in notes and "gone.txt" in notes


def test_a_link_within_the_corpus_changes_no_order(tmp_path):
    write(tmp_path, {"b/1.txt": "first", "c.txt": "second", "d/1.txt": "third"})
    (tmp_path / "a").symlink_to(tmp_path / "d")
    assert list(Corpus((str(tmp_path),)).read()) == ["first", "second", "third"]
