"""Language models as settings: generation, LoRA, quantized weights and the choice of attention."""
