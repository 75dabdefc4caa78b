"""The programs that the benchmark times whole. Each builder is given a folder, and returns a function that runs one."""

import torch


def trainer(folder):
    """20 steps of the transformers Trainer on a small GPT-2, with two loader workers."""
    from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

    config = GPT2Config(
        vocab_size=1000, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (160, 128))]
    arguments = TrainingArguments(
        folder / "trainer",
        per_device_train_batch_size=8,
        max_steps=20,
        dataloader_num_workers=2,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        use_cpu=True,
    )

    def run():
        trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples)
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    return run


def pipeline(folder, size=20_000):
    """Three folds of a scikit-learn pipeline that scales its rows, projects them and fits a forest."""
    from sklearn.datasets import make_classification
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, labels = make_classification(size, 40, n_informative=10, random_state=0)
    model = make_pipeline(StandardScaler(), PCA(20, random_state=0), RandomForestClassifier(50, random_state=0))
    return lambda: cross_val_score(model, rows, labels, cv=3)


def short_pipeline(folder):
    return pipeline(folder, 5000)


PROGRAMS = {builder.__name__: builder for builder in (trainer, pipeline, short_pipeline)}
