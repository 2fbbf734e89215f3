import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def samples(count=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, 4, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (count, 8), generator=generator))


def loader(batch_size=64, count=300, **options):
    return DataLoader(samples(count), batch_size, **options)


def trainer(package=pl, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return package.Trainer(**quiet | {"enable_model_summary": False, "max_epochs": 1} | options)


class Tagging:
    """Labels each of a sample's positions. It is mixed into either package's LightningModule."""

    def __init__(self, width=256, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        hidden = [nn.Linear(4, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.GELU()]
        self.net = nn.Sequential(*hidden, nn.Linear(width, 3))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log_dict({"step_number": float(self.trainer.global_step)})
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Tagger(Tagging, pl.LightningModule):
    pass


class Adversaries(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4))
        self.judge = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 1))

    def training_step(self, batch, batch_idx):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            made = self.maker(torch.randn(batch[0].shape, device=self.device))
            self.manual_backward(sign * (self.judge(batch[0]) - self.judge(made)).mean())
            self.clip_gradients(optimizer, 1.0, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters()) for part in (self.maker, self.judge)]
        steps = self.trainer.estimated_stepping_batches
        return optimizers, [torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 1e-3, total_steps=steps)]


class Penalized(Tagger):
    """Its backward pass needs more than the standard one."""

    def backward(self, loss):
        gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        (loss + sum(gradient.square().sum() for gradient in gradients)).backward()


class Validated(Tagger):
    """Validation needs far more than training."""

    def on_validation_epoch_start(self):
        self.sizes = []

    def validation_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))
        self.log("spread", self.net(batch[0].repeat(1, 16, 1)).std())


class Data(pl.LightningDataModule):
    """It augments on the device, at more cost than the model's."""

    def __init__(self, batch_size=64):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.classes = 3
        self.training, _ = torch.utils.data.random_split(samples(), [250, 50])

    def train_dataloader(self):
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0][..., None].repeat(1, 1, 1, 512).mean(-1), batch[1]


class BuiltLate(Tagger):
    """It has no parameters until it is set up."""

    def __init__(self):
        pl.LightningModule.__init__(self)

    def setup(self, stage):
        classes = self.trainer.datamodule.classes
        self.net = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, classes))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        steps = len(self.trainer.datamodule.train_dataloader())
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]


class Recorder(pl.Callback):
    def __init__(self):
        self.updates, self.losses, self.validations = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
        self.updates.append((optimizer.param_groups[0]["lr"], gradient))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(float(outputs["loss"]))
