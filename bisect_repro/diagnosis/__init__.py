"""Why two runs differ: a symptom goes to the rules of every cause, and `decide` weighs what they propose."""
