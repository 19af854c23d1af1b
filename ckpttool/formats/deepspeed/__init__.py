"""DeepSpeed: ZeRO stages 0 to 3, AutoTP, pipelines, MoE, the universal layout, and a Trainer's folder around them."""
