package kube

import corev1 "k8s.io/api/core/v1"

// Finished reports whether all of a pod's containers have ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// ClaimBehind returns the name of the claim behind one of a pod's volumes, or "".
func ClaimBehind(pod *corev1.Pod, v corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return pod.Name + "-" + v.Name
	}
	return ""
}

// ClaimsOf returns the names of the claims that a pod uses.
func ClaimsOf(pod *corev1.Pod) (claims []string) {
	for _, v := range pod.Spec.Volumes {
		if name := ClaimBehind(pod, v); name != "" {
			claims = append(claims, name)
		}
	}
	return claims
}
