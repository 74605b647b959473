- &sum
  name: sum
  reduce: sum
  dim: 0
  source: [3, -1, 5]
  index: [1, 0, 1]
  grad: [10, -2]
  expected: [-1, 8]
  expected_grad: [-2, 10, -2]

- <<: *sum
  name: product
  reduce: prod
  expected: [-1, 15]
  expected_grad: [-10, 10, -6]

- <<: *sum
  name: maximum
  reduce: amax
  expected: [-1, 5]
  expected_arg: [1, 2]
  expected_grad: [0, 10, -2]
