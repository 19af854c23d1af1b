"""These checks judge the tensors of one model and of its optimizer."""
