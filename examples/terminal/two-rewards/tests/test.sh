#!/bin/bash
[[ $(xargs <sorted.txt) == "4 30 100" ]] && sorted=1
[[ $(cat sum.txt) == 138 ]] && summed=1
# `reward` is the score. The other keys get statistics of their own.
echo "{\"reward\": $((sorted && summed)), \"sorted\": ${sorted:-0}, \"summed\": ${summed:-0}}" |
    tee /logs/verifier/reward.json
