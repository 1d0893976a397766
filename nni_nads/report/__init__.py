"""What people look at: TensorBoard, figures, the CSV and the HTML report."""
