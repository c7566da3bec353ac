from qtool.quantizer.techniques.gptq.rounding import damped_for_rounding, feedback_for, round_columns


def round_with_feedback(steps, scales, bounds, covariance, rows):
    return round_columns(steps, scales, bounds, feedback_for(damped_for_rounding(covariance, rows)))
