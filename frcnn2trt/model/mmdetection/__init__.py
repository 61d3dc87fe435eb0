"""Reading an MMDetection 2.x or 3.x model, without MMDetection."""
