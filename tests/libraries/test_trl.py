"""TRL's `GRPOTrainer`, with generation in other processes."""

import contextlib
import re
import signal
import socket
import threading

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rl_transport as rt
from rl_transport.trl import RemoteRollouts, serve_rollouts
from tests.commands import ROOT
from tests.libraries.tiny_llm import EOS, PAD, fingerprint, language_model, tokenizer, work
from tests.test_docs import programs_on

pytestmark = [pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore:.*`rollout_func`")]

PROMPTS = [first + second for first in "abcd" for second in "efgh"]


class Job:
    """A trainer whose reward is for digits. That also checks where each rollout comes from."""

    def __init__(self, run, folder, model=None, is_chat=False, **options):
        self.rewards, self.workers, self.steps, self.weights = [], set(), [], set()
        prompts = [[{"role": "user", "content": text}] if is_chat else text for text in PROMPTS]
        dataset = Dataset.from_dict({"prompt": prompts, "text": PROMPTS})
        self._ending = ":" if is_chat else ""
        settings = {"per_device_train_batch_size": 16, "num_generations": 4, "learning_rate": 0.03}
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        self.trainer = GRPOTrainer(
            language_model() if model is None else model,
            self.reward,
            GRPOConfig(str(folder), **settings | options),
            dataset,
            dataset.select(range(4)),
            tokenizer(),
            rollout_func=RemoteRollouts(run),
        )

    def reward(self, completions, completion_ids, text, asked, weights, worker, **unused):
        trainer = self.trainer
        assert asked == trainer.processing_class([each + self._ending for each in text]).input_ids
        assert set(weights) == {fingerprint(trainer.model)}
        rewards = [sum(2 <= token < 6 for token in ids) / 6 for ids in completion_ids]
        self.rewards.append(sum(rewards) / len(rewards))
        self.steps.append(trainer.state.global_step)
        self.workers.update(worker)
        self.weights.update(weights)
        return rewards


@pytest.fixture
def workers(spawn, server, run_name):
    def start(*options):
        started = [spawn(work, server.url, run_name, *each) for each in options]
        assert [worker.receive(200) for worker in started] == ["ready"] * len(options)
        return started

    return start


def test_it_learns_from_two_workers_of_which_one_is_killed(join, workers, tmp_path):
    steady, doomed = workers((), (False, 8))
    job = Job(run := join(), tmp_path, max_steps=25)
    job.trainer.train()
    assert job.steps == list(range(25)) and job.workers == {steady.pid, doomed.pid}
    assert doomed.join() == -signal.SIGKILL
    print(f"The reward has gone from {job.rewards[0]:.2f} to {job.rewards[-1]:.2f}.")
    assert job.rewards[0] < 0.4 and job.rewards[-1] > 0.8

    job.trainer.evaluate()
    job.trainer.model.load_state_dict(language_model(1).state_dict())  # within the same step
    job.trainer.evaluate()
    assert job.steps[-1] == 25 and job.rewards[-1] < 0.4
    stats = rt.Table(run, "rollouts").stats()
    assert (stats["items"], stats["dropped"]) == (0, 0)


def test_lora_resumes_while_the_workers_have_other_weights_of_that_step(join, workers, tmp_path):
    workers((True,), (True,))

    def train(folder, checkpoint=None, **options):
        options["lr_scheduler_type"] = "constant"
        with join() as run:
            job = Job(run, tmp_path / folder, language_model(lora=True), is_chat=True, **options)
            job.trainer.train(checkpoint)
            published = rt.Weights(run, "rollouts").latest().value
        assert len(published) == 2 and all("lora_" in name for name in published)
        return job

    train("saved", max_steps=2, save_strategy="steps", save_steps=2)
    abandoned = train("abandoned", max_steps=3, seed=1)
    table = rt.Table(join(), "rollouts")
    table.write(table.allocate(1), {"request": [{"prompt_ids": [6, 7], "is_adapter": True}]})
    resumed = train("saved", str(tmp_path / "saved" / "checkpoint-2"), max_steps=4)
    assert (abandoned.steps, resumed.steps) == ([0, 1, 2], [2, 3])
    assert len(abandoned.weights | resumed.weights) == 5 and not table.rows()


def be_a_rank(pipe, url, name, folder):
    with rt.connect(url, name) as run:
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        job = Job(run, folder, max_steps=4, ddp_backend="gloo", **options)
        job.trainer.train()
        assert job.trainer.accelerator.num_processes == 2
        pipe.send((job.steps, job.weights))


def test_two_ranks_each_get_their_own_rollouts(server, run_name, spawn, workers, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [
        spawn(be_a_rank, server.url, run_name, tmp_path, RANK=rank, LOCAL_RANK=rank, **group)
        for rank in "01"
    ]
    workers((), ())
    (steps, weights), other = (rank.receive(300) for rank in ranks)
    assert (steps, weights) == other and steps == [0, 1, 2, 3] and len(weights) == 4


@pytest.fixture
def serve(join):
    """Serves from a thread, and returns a list that will have the error which ends it."""
    threads, errors = [], []

    def start(generate, model=None):
        def target(run):
            try:
                with run:
                    serve_rollouts(run, model or language_model(), generate)
            except Exception as error:
                errors.append(error)

        threads.append((run := join(), threading.Thread(target=target, args=(run,))))
        threads[-1][1].start()
        return errors

    yield start
    for run, thread in threads:
        with contextlib.suppress(rt.TransportError):
            run.close()
        thread.join(30)


def roll_out(run, folder):
    trainer = Job(run, folder).trainer
    return trainer.rollout_func(["ab"], trainer)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ([[2]], "must return a dict"),
        ({"completion_ids": [[2], [3]], "logprobs": None}, "completion_ids must have an entry"),
        ({"completion_ids": [[]], "logprobs": None}, "empty completion"),
        ({"completion_ids": [[2, 3]], "logprobs": [[0.0]]}, "each completion token"),
    ],
)
def test_the_trainer_is_told_why_its_last_worker_has_failed(join, serve, tmp_path, output, cause):
    serve(lambda prompts: output)
    with pytest.raises(rt.WorkerFailed, match=cause):
        roll_out(run := join(), tmp_path)
    assert not rt.Table(run, "rollouts").rows()


def test_a_worker_without_the_adapter_generates_nothing(join, serve, tmp_path):
    serve(lambda prompts: {"completion_ids": [[2]], "logprobs": None})
    trainer = Job(join(), tmp_path, language_model(lora=True)).trainer
    with pytest.raises(rt.WorkerFailed, match="does not match the weights"):
        trainer.rollout_func(["ab"], trainer)


def test_tensors_become_lists_and_padding_is_refused(join, serve, tmp_path):
    completions = [[2, EOS, PAD, PAD], [2, PAD, PAD, EOS]]
    serve(lambda prompts: {"completion_ids": torch.tensor([completions.pop()]), "logprobs": None})
    output = roll_out(run := join(), tmp_path)
    assert output == {"prompt_ids": [[6, 7]], "completion_ids": [[2, 0, 0, 1]], "logprobs": None}
    with pytest.raises(ValueError, match="padded completion"):
        roll_out(run, tmp_path)


def test_what_would_generate_from_part_of_the_input_is_refused(join, tmp_path, monkeypatch):
    trainer = Job(run := join(), tmp_path).trainer
    monkeypatch.setattr(trainer, "is_fsdp_enabled", True)
    with pytest.raises(ValueError, match="only a shard"):
        trainer.rollout_func(["ab"], trainer)
    monkeypatch.setattr(trainer, "_tokenize_prompts", lambda prompts: ([[6, 7]], ["an image"]))
    with pytest.raises(ValueError, match="cannot have images"):
        trainer.rollout_func(["ab"], trainer)
    assert rt.Weights(run, "rollouts").stats()["produced"] == 0


def test_rollouts_of_another_trainers_weights_are_refused(join, serve, tmp_path, monkeypatch):
    trainer, other = Job(join(), tmp_path).trainer, rt.Weights(join(), "rollouts")

    def publish():
        other.publish(language_model(1).state_dict(), version=7)

    monkeypatch.setattr(trainer.accelerator, "wait_for_everyone", publish)
    serve(lambda prompts: {"completion_ids": [[2]], "logprobs": None})
    with pytest.raises(rt.ConfigMismatch, match="weights of step 7"):
        trainer.rollout_func(["ab"], trainer)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_documented_job_trains_a_real_model(launch, tmp_path):
    page = ROOT / "docs" / "trl.md"
    (program,) = programs_on(page)
    (tmp_path / "job.py").write_text(program)
    (line,) = re.findall(r"^rl-transport launch .*", page.read_text(), re.MULTILINE)
    line = line.replace("rl-transport", "python -m rl_transport", 1)
    command = launch("sh", "-c", f"cd {tmp_path} && {line}")
    command.until("train_runtime", 1100)
    output = command.ends()
    print(output)
    assert output.count("'reward':") == 3 and "Traceback" not in command.errors
