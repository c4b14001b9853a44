"""A segmentation network under Lightning."""

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0])["out"], batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = DataLoader(TensorDataset(torch.rand(24, 3, 128, 128), torch.randint(21, (24, 128, 128))), 8)
lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False).fit(Segmenter(), data)
