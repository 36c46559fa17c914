from tests.slurm import finish, start_now, two_nodes, warn_of_the_time_limit
from tests.support import ROOT, losses, rows, run, wait_for


def test_a_requeued_job_on_two_nodes_equals_an_unbroken_run(case, tmp_path):
    out, config = tmp_path / "out", tmp_path / "a.yaml"
    flags = ["--config", config, "--train_data", case / "tokens.bin", "--warmup_steps", 10**5, "--batch_size", 2]
    model = (case / "train.yaml").read_text().split("train:")[0]
    config.write_text(model)  # it has no end in sight until it is interrupted
    with two_nodes(tmp_path) as submit:
        job = submit("requeue.sbatch", "korean_llm.pretrain", *flags, "--checkpoint_dir", out, QUINTET_ROOT=str(ROOT))
        wait_for(lambda: (out / "metrics.jsonl").exists() and rows(out), 300)
        warn_of_the_time_limit(job)
        config.write_text(f"{model}train: {{max_steps: {len(rows(out)) + 20}}}")
        start_now(job)
        log = finish(job, tmp_path)
    assert log.count("Launcher: srun; 2 x") == 2 and "is requeued" in log and "Resuming from" in log
    run("korean_llm.pretrain", *flags, "--checkpoint_dir", tmp_path / "whole", ranks=2)
    assert losses(out) == losses(tmp_path / "whole")
