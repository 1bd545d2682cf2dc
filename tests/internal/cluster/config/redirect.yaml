# In an interactive cluster, a pod that names Cleat's published image gets the local one, and endpoints.yaml's variables.
# So a person can apply the manifests, the chart and the examples as the docs say.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: { name: test-cluster }
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
  matchConditions:
    - { name: published-image, expression: "object.spec.containers[0].image.startsWith('ghcr.io/cleat/cleat:')" }
  reinvocationPolicy: Never
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: 'replace', path: '/spec/containers/0/image', value: 'localhost/cleat:e2e'}] +
          (object.spec.containers[0].name != 'ebs-plugin' ? [] : [
            JSONPatch{op: 'add', path: '/spec/containers/0/env/-', value: Object.spec.containers.env{name: 'NODE_IP',
              valueFrom: Object.spec.containers.env.valueFrom{fieldRef: Object.spec.containers.env.valueFrom.fieldRef{fieldPath: 'status.hostIP'}}}},
            JSONPatch{op: 'add', path: '/spec/containers/0/env/-', value: {'name': 'AWS_EC2_METADATA_SERVICE_ENDPOINT', 'value': 'http://$(NODE_IP):1338'}},
            JSONPatch{op: 'add', path: '/spec/containers/0/env/-', value: {'name': 'AWS_ENDPOINT_URL', 'value': 'http://10.77.0.1:8080'}}
          ])
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: { name: test-cluster }
spec: { policyName: test-cluster }
