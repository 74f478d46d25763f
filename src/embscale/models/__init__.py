"""The trained models, each a LightningModule, and the losses."""
