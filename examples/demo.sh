#!/bin/sh
# The README's first runs. It writes into the current folder.
set -e
bertlab samples
bertlab train task=classify data.train=helpdesk/tickets.csv 'data.text=[subject,body]' data.label=queue out=router
bertlab train task=rank distill.teacher=cross-encoder/ms-marco-MiniLM-L6-v2 \
  distill.unlabelled=helpdesk/questions.txt data.corpus=helpdesk/articles.jsonl data.dev=helpdesk/judged.jsonl \
  task.candidates=10 task.negatives=3 out=student
bertlab index checkpoint=student input=helpdesk/articles.jsonl out=cache
bertlab ask checkpoint=student index=cache top_k=1 question="Where should I keep the battery over the winter?"
