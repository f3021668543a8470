"""Fine-tuning of a backbone, with augmentation, distillation and checkpoints."""
